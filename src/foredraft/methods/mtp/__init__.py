"""Multi-token prediction: modules that read the target's final state, the target's own or new."""

from foredraft.methods.base import Method
from foredraft.methods.mtp import formats
from foredraft.methods.mtp.checkpoint import MtpCheckpoint, MtpOptions, open_native
from foredraft.methods.mtp.method_config import MtpMethodConfig
from foredraft.methods.mtp.native import NATIVE

__all__ = ["METHOD", "NATIVE", "MtpOptions", "open_native"]

METHOD = Method("mtp", formats.recognizes, MtpCheckpoint.open, MtpMethodConfig, MtpOptions)
