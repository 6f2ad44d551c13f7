"""Multi-token prediction: modules that read the target's final state, the target's own or new."""

from foredraft.methods.interface import Method
from foredraft.methods.mtp import formats
from foredraft.methods.mtp.native import NATIVE
from foredraft.methods.mtp.recipe import MtpRecipe
from foredraft.methods.mtp.saved import MtpOptions, SavedMtp, open_native

__all__ = ["METHOD", "NATIVE", "MtpOptions", "open_native"]

METHOD = Method("mtp", formats.recognizes, SavedMtp.open, MtpRecipe, MtpOptions)
