"""The compiled extension. A missing or stale one is an error, never a silent slow path."""

import torch  # noqa: F401  (first, so that the extension shares torch's OpenMP pool)

_REBUILD = "Run `pip install .` in the project's folder."

try:
    import _acss_native as extension
except ImportError as error:
    raise ImportError(f"acss's compiled extension did not load ({error}). {_REBUILD}") from error

if extension.INTERFACE != 4:
    raise ImportError(f"{extension.__file__} was built from another version of acss. {_REBUILD}")

__all__ = ["extension"]
