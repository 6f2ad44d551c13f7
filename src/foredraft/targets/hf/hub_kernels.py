"""Keeps transformers from downloading and running kernels from the Hugging Face Hub unasked.

`from_pretrained(use_kernels=False)` stops only the swapping of layers. A quantiser, a model's
constructor and an `attn_implementation` in config.json each download kernels regardless, and
`USE_HUB_KERNELS=NO` stops only some of those. All of them call one function, which is replaced
while a model is built, loaded and first run.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn
from unittest import mock

from foredraft.core.errors import ForedraftError

_DOWNLOAD_FUNCTION = "transformers.integrations.hub_kernels.get_kernel_hub"


class _DownloadBlocked(Exception):
    """Raised inside transformers in place of a download. Its message is the kernel's repository."""


def check_hub_kernels_usable() -> None:
    """Refuses `--hub-kernels` where transformers would ignore it or cannot honour it."""
    from transformers.utils import ENV_VARS_TRUE_VALUES, is_kernels_available

    setting = os.environ.get("USE_HUB_KERNELS", "YES")
    if setting.upper() not in ENV_VARS_TRUE_VALUES:
        raise ForedraftError(
            f"--hub-kernels was given, but USE_HUB_KERNELS={setting} turns them off; "
            "unset the variable or drop the flag"
        )
    if not is_kernels_available():
        raise ForedraftError(
            "--hub-kernels needs a version of the kernels package that transformers accepts; "
            "run `pip install 'transformers[kernels]'`"
        )


@contextmanager
def hub_kernel_policy(model_name: str, allowed: bool) -> Iterator[None]:
    """Unless `allowed`, blocks kernel downloads, and refuses a model that fails without one."""
    from transformers.utils import is_kernels_available

    # Without the kernels package, transformers has no way to download one.
    if allowed or not is_kernels_available():
        yield
        return
    try:
        with mock.patch(_DOWNLOAD_FUNCTION, _block_download):
            yield
    except Exception as error:  # transformers and our own loader wrap the cause in other errors
        repository = _blocked_repository(error)
        if repository is None:
            raise
        raise ForedraftError(
            f"{model_name} needs the kernel {repository} from the Hugging Face Hub; "
            "pass --hub-kernels to download and run it"
        ) from None


def _block_download(repository: str, **_: Any) -> NoReturn:
    raise _DownloadBlocked(repository)


def _blocked_repository(error: BaseException | None) -> str | None:
    """The kernel whose blocked download led to `error`, if one did."""
    while error is not None:
        if isinstance(error, _DownloadBlocked):
            return str(error)
        error = error.__context__
    return None
