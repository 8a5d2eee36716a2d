// The Python module. Each instruction set builds its own from this header, so their code never mixes.
//
// Every argument is an integer, tensors as addresses: native.py has checked them, and torch's C++ ABI stays out.
#pragma once

#include <Python.h>

#include "blockwise.h"
#include "dot.h"
#include "processor.h"
#include "tiled.h"

// Returns 0 when done, or else the bytes of workspace to call again with. Large workspaces come from
// torch's allocator, where memory measurements see them.
template <class Multiply>
i64 run_in_workspace(const Multiply& multiply, void* workspace, i64 workspace_bytes) {
  alignas(64) float small[16 << 10];
  const i64 needed = multiply.workspace_floats() * i64(sizeof(float));
  if (needed > std::max<i64>(sizeof small, workspace_bytes)) return needed;
  multiply.run(needed > i64(sizeof small) ? static_cast<float*>(workspace) : small);
  return 0;
}

template <class Engine>
i64 multiply(const Product& p, void* workspace, i64 workspace_bytes) {
  if (p.m == 1) return run_in_workspace(typename Engine::template OneRow<Engine>{p}, workspace, workspace_bytes);
  if (p.m <= Engine::DOT_LIMIT) return run_in_workspace(DotMultiply<Engine>{p}, workspace, workspace_bytes);
  return run_in_workspace(TiledMultiply<Engine>{p}, workspace, workspace_bytes);
}

template <class Isa, class FloatEngine, class Bfloat16Engine>
struct Module {
  static void* address(i64 value) { return reinterpret_cast<void*>(value); }
  static const u8* bytes(i64 value) { return reinterpret_cast<const u8*>(value); }

  // x, codes, scales, bias, y, m, n, k, dtype, threads, workspace, workspace_bytes
  static i64 linear(const i64* a) {
    const Product p{address(a[0]), bytes(a[1]), bytes(a[2]), address(a[3]), address(a[4]),
                    a[5],          a[6],        a[7],        Dtype(a[8]),   int(a[9])};
    return p.dtype == Dtype::bf16 ? multiply<Bfloat16Engine>(p, address(a[10]), a[11])
                                  : multiply<FloatEngine>(p, address(a[10]), a[11]);
  }

  // codes, scales, out, blocks, dtype, threads
  static i64 expand(const i64* a) {
    dequantize<Isa>(bytes(a[0]), bytes(a[1]), address(a[2]), a[3], Dtype(a[4]), int(a[5]));
    return 0;
  }

  // x, out, blocks, dtype, carry, threads
  static i64 round(const i64* a) {
    fake_quantize<Isa>(address(a[0]), address(a[1]), a[2], Dtype(a[3]), u32(a[4]), int(a[5]));
    return 0;
  }

  static i64 use_threads(const i64* a) {
    fork_join = reinterpret_cast<ForkJoin>(a[0]);
    return 0;
  }

  static i64 features(const i64*) { return processor_features(); }

  template <i64 (*function)(const i64*), int COUNT>
  static PyObject* call(PyObject*, PyObject* const* args, Py_ssize_t count) {
    if (count != COUNT) return PyErr_Format(PyExc_TypeError, "expected %d arguments, got %zd", COUNT, count);
    i64 values[COUNT + 1] = {}, result;
    for (int i = 0; i < COUNT; ++i) {
      values[i] = PyLong_AsLongLong(args[i]);
      if (values[i] == -1 && PyErr_Occurred()) return nullptr;
    }
    Py_BEGIN_ALLOW_THREADS
    result = function(values);
    Py_END_ALLOW_THREADS
    return PyLong_FromLongLong(result);
  }

  template <i64 (*function)(const i64*), int COUNT>
  static PyMethodDef method(const char* name) {
    return {name, (PyCFunction)(void (*)())call<function, COUNT>, METH_FASTCALL, nullptr};
  }

  static PyObject* create(const char* name) {
    static PyMethodDef methods[] = {method<linear, 12>("linear"),          method<expand, 6>("dequantize"),
                                    method<round, 6>("fake_quantize"),     method<use_threads, 1>("use_threads"),
                                    method<features, 0>("features"),       {}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, name, nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};
    tables.fill();
    return PyModule_Create(&definition);
  }
};

#define QS_MODULE(name, Isa, FloatEngine, Bfloat16Engine) \
  PyMODINIT_FUNC PyInit_##name() { return Module<Isa, FloatEngine, Bfloat16Engine>::create(#name); }
