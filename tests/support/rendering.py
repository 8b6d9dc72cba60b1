"""Renderers and queries, made from messages as clients write them."""

from etude.chat.renderer import Renderer
from etude.config.settings import ModelSettings
from etude.schema.messages import Message
from etude.schema.queries import Query


def renderer_of(chat, now=None, **settings):
    return Renderer(chat, ModelSettings(path="any", **settings), now, [chat.tokenizer.eos_token_id])


def query_of(messages, **fields):
    return Query(list(map(Message.from_json, messages)), **fields)
