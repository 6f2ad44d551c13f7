"""Multi-token prediction (MTP): modules that draft from the target's final hidden state.

They are either native, which means that they came in the target's checkpoint, or trained here.
"""

from foredraft.methods.base import Method
from foredraft.methods.mtp import formats
from foredraft.methods.mtp.checkpoint import MtpCheckpoint, MtpOptions, open_native
from foredraft.methods.mtp.method_config import MtpMethodConfig
from foredraft.methods.mtp.native import NATIVE

__all__ = ["METHOD", "NATIVE", "MtpOptions", "open_native"]

METHOD = Method(
    name="mtp",
    recognizes=formats.recognizes,
    open=MtpCheckpoint.open,
    method_config=MtpMethodConfig,
    options=MtpOptions,
)
