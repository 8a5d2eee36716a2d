"""The error and the warning of both packages. They live in the lower one, and this module imports nothing."""


class QuantscopeError(Exception):
    """The base of every error that a user's input can cause."""


class FallbackWarning(RuntimeWarning):
    """A slower path is in use. The results are the same."""
