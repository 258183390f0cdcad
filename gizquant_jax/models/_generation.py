"""From a prompt to the text that follows it."""

from collections.abc import Mapping, Sequence
from typing import Any, overload

from gizquant_jax._attention.cache import check_format
from gizquant_jax._attention.pages import CacheFormat
from gizquant_jax.errors import GizquantError
from gizquant_jax.models._answers import Generation, generations_of
from gizquant_jax.models._cached_decoder import CachedDecoder
from gizquant_jax.models._chat import Messages
from gizquant_jax.models._compiling import Activations, rounding_of
from gizquant_jax.models._generation_config import Choices, choices_of
from gizquant_jax.models._model import Model, checked_tokens

_MAX_TOKENS = 64
_RESERVED_TOKENS = 512
"""The cache starts with room for an answer of this length, and grows for a longer one."""


def rendered(model: Model, prompt: str | Messages, options: Mapping[str, Any] | None) -> str:
    if model.chat_template is None:
        raise GizquantError("this model has no chat template; open it with `models.load`")
    return model.chat_template().render(prompt, options)


def _is_conversation(prompt: Any) -> bool:
    return (
        isinstance(prompt, list | tuple)
        and bool(prompt)
        and all(isinstance(message, Mapping) and "role" in message for message in prompt)
    )


def _prompt_tokens(
    model: Model, prompt: Any, chat: bool, options: Mapping[str, Any] | None
) -> list[int]:
    tokenizer = model.tokenizer
    if not isinstance(prompt, str) and not _is_conversation(prompt):
        raise GizquantError(
            'a prompt is a text, or a list of messages such as {"role": "user", "content": "Hi"}, '
            f"not {prompt!r:.100}"
        )
    if isinstance(prompt, str) and prompt != prompt.encode(errors="replace").decode():
        raise GizquantError("the prompt is not UTF-8; check the terminal's encoding")
    if chat or not isinstance(prompt, str):
        # A template spells out the first token itself.
        tokens = tokenizer.encode(rendered(model, prompt, options), begin=False)
    elif options:
        raise GizquantError("`template_options` are for a chat; give messages, or `chat=True`")
    else:
        tokens = tokenizer.encode(prompt) or ([] if tokenizer.begin is None else [tokenizer.begin])
    if not tokens:
        raise GizquantError("generating needs a prompt")
    return tokens


def _most_tokens(choices: Choices, is_chosen: bool, prompt: int, context: int) -> int:
    """The caller's number has to fit the context. Any other is cut to it."""
    most = choices.max_tokens
    if most is None:
        most = _MAX_TOKENS if choices.max_length is None else choices.max_length - prompt
    if not is_chosen:
        most = max(min(most, context - prompt), 1)
    if prompt + most > context:
        raise GizquantError(
            f"the prompt's {prompt} tokens and {most} more pass the model's {context}; "
            "shorten the prompt, or ask for fewer"
        )
    return most


@overload
def generate(model: Model, prompt: str | Messages, **options: Any) -> Generation: ...
@overload
def generate(
    model: Model, prompt: Sequence[str | Messages], **options: Any
) -> list[Generation]: ...
def generate(  # type: ignore[misc]
    model: Model,
    prompt: str | Messages | Sequence[str | Messages],
    *,
    max_tokens: int | None = None,
    temperature: float | None = None,
    seed: int = 0,
    top_p: float | None = None,
    chat: bool = False,
    activations: Activations = None,
    top_k: int | None = None,
    repetition_penalty: float | None = None,
    stop: str | Sequence[str] = (),
    cache: CacheFormat = "q8",
    template_options: Mapping[str, Any] | None = None,
    generation_config: bool = True,
) -> Generation | list[Generation]:
    """The text that follows a prompt, piece by piece, up to any of the model's end tokens.

    A setting that is left as None follows the model's generation_config.json, as in transformers,
    or a GGUF's sampling keys.

    Args:
        model: As `load` gives it.
        prompt: The text to go on from, or a list of messages to answer, each with a "role" and a
            "content". A list of such prompts runs as one batch.
        max_tokens: The most tokens to add. Without any setting, 64.
        temperature: 0 takes the likeliest token, as does no setting. Above 0, tokens are drawn.
        seed: For those draws.
        top_p: Draw only from the likeliest tokens whose probabilities add up to this.
        chat: Take a text as a user's message, in the model's own chat template.
        activations: "int8" rounds the inputs of packed products, as in `linear`, and "float" does
            not. By default, they are rounded on a CPU, wherever that is faster and costs little.
        top_k: Draw only from this many of the likeliest tokens. 0 sets no limit.
        repetition_penalty: Above 1, it lowers the logits of the tokens that have occurred.
        stop: The answer ends before the first of these strings.
        cache: The format of the KV cache: "q8", "q4", "bfloat16" or "float32".
        template_options: The chat template's own variables, such as `{"enable_thinking": False}`.
        generation_config: Whether to follow those.

    Returns:
        An iterator of strings, or for a batch a list of them.

    Raises:
        GizquantError: If the prompt and `max_tokens` pass the model's context, a setting is not
            supported, the chat template is missing or fails, or the logits are not finite.

    Example:
        >>> model = gq.models.load("openai-community/gpt2")
        >>> pieces = gq.models.generate(model, "The capital of France is", max_tokens=1)
        >>> text = "".join(pieces)
    """
    rounding_of(activations)  # The model runs only later, as the text is read.
    check_format(cache)
    choices = choices_of(
        model,
        generation_config,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        stop=stop,
    )
    is_batch = (
        isinstance(prompt, list | tuple) and bool(prompt) and not isinstance(prompt[0], Mapping)
    )
    prompts = [
        _prompt_tokens(model, each, chat, template_options)
        for each in (prompt if is_batch else [prompt])
    ]
    longest = max(map(len, prompts))
    most = _most_tokens(choices, max_tokens is not None, longest, model.decoder.context)
    for tokens in prompts:
        checked_tokens(model.decoder, model.vocabulary, [tokens])
    decoder = CachedDecoder(model.decoder, model.outer, model.params["blk"], activations, cache)
    decoder.reserve(len(prompts), longest + min(most, _RESERVED_TOKENS))
    sampler = choices.sampler(prompts, model.vocabulary, seed)
    picks = decoder.sample(prompts, sampler, most, model.tokenizer.ends)
    generations = generations_of(picks, model.tokenizer, prompts, choices.stop)
    return generations if is_batch else generations[0]
