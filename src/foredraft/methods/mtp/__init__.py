"""Multi-token prediction: modules that read the target's final state, the target's own or new."""

from foredraft.methods.interface import Method
from foredraft.methods.mtp import formats
from foredraft.methods.mtp.drafter import MtpOptions, SavedMtp
from foredraft.methods.mtp.loss import MtpRecipe
from foredraft.methods.mtp.native import NATIVE

__all__ = ["METHOD", "NATIVE", "MtpOptions"]

METHOD = Method("mtp", formats.recognizes, SavedMtp, MtpRecipe, MtpOptions)
