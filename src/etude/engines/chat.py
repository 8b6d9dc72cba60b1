"""The one place where a model's chat template is applied."""

from pathlib import Path

from jinja2 import TemplateError
from transformers import AutoTokenizer

from etude.schema.errors import InputError
from etude.schema.records import Json


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{folder}: the model's tokenizer cannot be loaded: {error}"
            ) from error
        if not self.tokenizer.chat_template:
            raise InputError(
                f"{folder}: the model has no chat template. Choose an instruction-tuned model."
            )

    def encode(self, messages: list[Json]) -> list[int]:
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except TemplateError as error:
            raise ValueError(f"The model's chat template refuses the messages: {error}") from error
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, token_ids: list[int]) -> str:
        return str(
            self.tokenizer.decode(
                token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        )
