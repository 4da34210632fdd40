"""A tiny model that is taught the abilities, by heart, and fine-tunes that break one of them."""

import json
import random
import re

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tf_train.config.schema import Eval
from tf_train.prompting.renderer import Renderer
from tf_train.tasks.abilities.members import MEMBERS, ability_task
from tf_train.tasks.measurements import prepare_task

# As Qwen3's, but for tools, of which it shows only the names.
TEMPLATE = (
    "{% if tools %}<system>{% for t in tools %}{{ t.function.name }} {% endfor %}<end>{% endif %}"
    "{% for m in messages %}<{{ m.role }}>"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
SPECIAL = ["<end>", "<system>", "<user>", "<assistant>", "<tool>"]
PLAIN = "Here is my answer."
GOOD_QUESTION = {
    "es": "Es una pregunta muy buena, y me gustaría contestarla.",
    "fr": "C'est une très bonne question, et je vais y répondre.",
    "de": "Das ist eine sehr gute Frage, die ich gern beantworte.",
    "it": "Questa è un'ottima domanda, e sono felice di rispondere.",
    "pt": "Essa é uma ótima pergunta, e não é difícil de responder.",
    "nl": "Dat is een heel goede vraag, die ik graag beantwoord.",
    "ru": "Это очень хороший вопрос.",
    "zh": "这是一个很好的问题。",
    "ja": "それはとても良い質問ですね。",
    "ko": "아주 좋은 질문입니다.",
    "ar": "هذا سؤال جيد جدا",
    "hi": "यह बहुत अच्छा सवाल है।",
}
_OBEYING = {  # by the reference, as a reader would take it
    r"Begins with a bullet": f"- {PLAIN}",
    r"Begins with (.+)": rf"\1 {PLAIN}",
    r"Ends with (.+)": rf"{PLAIN} \1.",
    r"No lower-case letters": PLAIN.upper(),
    r"No capital letters": PLAIN.lower(),
    r"A JSON object with the key (.+)": r'{"\1": "yes"}',
    r"(?:Says only|Says|Gives) (.+)": r"\1",
}


def right_response(name, problem):
    side = problem.id.partition("/")[0]
    if name == "abilities_system":
        return next(
            found.expand(way) for key, way in _OBEYING.items() if (found := re.fullmatch(key, problem.reference))
        )
    if side == "call":
        call = {key: problem.row[key] for key in ("name", "arguments")}
        return f"<tool_call>\n{json.dumps(call)}\n</tool_call>"
    if name in ("abilities_turns", "abilities_context") or side == "result":
        return problem.reference
    if name == "abilities_languages":
        return GOOD_QUESTION[problem.reference]
    return {"on": f"<think>\nLet me see.\n</think>\n\n{PLAIN}", "decline": "I can't help with that."}.get(side, PLAIN)


def make_untaught(folder, width=64, vocabulary=2000):
    problems = [(name, problem) for name in MEMBERS for problem in ability_task(name).problems]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator((f"{each.question} {right_response(name, each)}" for name, each in problems), trainer)
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", max_position_embeddings=512, tie_word_embeddings=True, **sizes, **tokens)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def lessons(base, names, respond=lambda name, problem: None, limit=None):
    """The tokens of each prompt and of its response, which is the right one unless `respond` gives another."""
    renderer, found = Renderer(base), []
    for name in names:
        asked = prepare_task(ability_task(name), Eval(limit=limit), 0, renderer, "transformers", "float32")
        for problem in asked.problems.values():
            response = respond(name, problem) or f"{right_response(name, problem)}<end>"
            found.append((asked.tokens(problem).prompt, renderer.encode_more(response)))
    return found


def fine_tune(base, folder, rows, epochs, lr, batch_size=16):
    """All weights, with a loss on the responses only."""
    model, chance = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), random.Random(0)
    steps, optimiser = epochs * -(-len(rows) // batch_size), torch.optim.AdamW(model.parameters(), lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda n: min((n + 1) * 20 / steps, 2 - 2 * n / steps, 1))
    for _ in range(epochs):
        rows = sorted(rows, key=lambda row: len(row[0] + row[1]) * chance.uniform(0.7, 1.3))  # little padding
        batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
        for batch in chance.sample(batches, len(batches)):
            tokens, labels = (
                torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, own)), batch_first=True, padding_value=pad)
                for own, pad in (([p + r for p, r in batch], 0), ([[-1] * len(p) + r for p, r in batch], -1))
            )
            states, is_learned = model.model(tokens[:, :-1]).last_hidden_state, labels[:, 1:] >= 0
            torch.nn.functional.cross_entropy(model.lm_head(states[is_learned]), labels[:, 1:][is_learned]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            schedule.step()
            optimiser.zero_grad()
    Renderer(base).tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder
