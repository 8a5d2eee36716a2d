import pytest
import torch

import quantscope as qs
from quantscope.models.text import load_tokenizer, read_text, split_windows, tokenize
from support import SAMPLE

TEXT = "Première ligne\nsecond line\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_alike_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "text.txt").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(path) == read_text(str(path)) == read_text(TEXT) == TEXT


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_an_encoding_that_would_be_a_guess_is_refused(tmp_path, encoding):
    (path := tmp_path / "text.txt").write_bytes(TEXT.encode(encoding))
    with pytest.raises(qs.QuantscopeError, match="Save it as UTF-8"):
        read_text(path)


def test_a_mistyped_file_name_is_not_scored_as_text():
    with pytest.raises(qs.QuantscopeError, match="does not exist"):
        read_text("data/absent.txt")


def test_a_long_text_starts_with_the_same_tokens():
    tokenizer, text = load_tokenizer(qs.open(SAMPLE)), TEXT * 2000
    assert tokenize(tokenizer, text, 100).tolist() == tokenizer(text, add_special_tokens=False)["input_ids"][:100]


def test_windows_keep_a_short_tail_and_never_join_rows():
    assert [w.tolist() for w in split_windows(list(range(9)), 3, 8)] == [[0, 1, 2], [3, 4, 5], [6, 7]]
    assert [w.tolist() for w in split_windows(torch.arange(8).view(2, 4), 3, 99)] == [[0, 1, 2], [4, 5, 6]]
