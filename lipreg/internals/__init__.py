"""Every private name of torch and of Lightning that lipreg relies on. `tests/test_internals.py` watches each."""
