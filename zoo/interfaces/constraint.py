"""The base class of logits processors that restrict the output to a formal language."""

from zoo.interfaces.decoding import Processor


class Constraint(Processor):
    """A logits processor that allows an EOS token only once the output is valid, such as a JSON Schema's.

    An output with `finish_reason` "stop" is always valid: a stop string ends the output only if `accepts_text`
    is true for the text before it.
    """

    def accepts_text(self, text: str) -> bool:
        """Return whether `text` is a complete, valid output."""
        raise NotImplementedError
