"""The line about speed with which `generate` and `chat` end."""

from dataclasses import dataclass

from foredraft.engine.request import Request


@dataclass
class Speed:
    """Totals over some answers. Rates leave out prefill, and the first token that it gives."""

    new_tokens: int = 0
    decoded_tokens: int = 0
    passes: int = 0
    decode_seconds: float = 0.0
    prefilled_tokens: int = 0
    prefill_seconds: float = 0.0

    def add(self, request: Request) -> None:
        if not request.num_new_tokens:  # it was stopped during prefill
            return
        self.new_tokens += request.num_new_tokens
        self.decoded_tokens += request.num_new_tokens - 1
        self.passes += len(request.passes)
        self.decode_seconds += request.decode_seconds
        self.prefilled_tokens += request.prompt_length - request.num_cached_tokens
        self.prefill_seconds += request.first_token_seconds

    def __str__(self) -> str:
        rate = "-"
        acceptance_length = "-"
        if self.passes and self.decode_seconds:
            rate = f"{self.decoded_tokens / self.decode_seconds:.1f}"
            acceptance_length = f"{self.decoded_tokens / self.passes:.2f}"
        tokens = "1 token" if self.new_tokens == 1 else f"{self.new_tokens} tokens"
        return (
            f"{tokens}, {rate} tokens per second, acceptance length {acceptance_length} "
            f"(prefill: {self.prefilled_tokens} in {self.prefill_seconds:.2f} s)"
        )
