"""Answers alone carry loss, under any template, and the loss is that of stock `transformers`."""

import json
from itertools import islice
from pathlib import Path

import pytest
import torch
import transformers

import rcp
from harness import TINY, losses, result
from rcp import tooling
from rcp_finetune.sft.components import ChatModel, Chats
from rcp_text.vocabulary import Specials, learn
from rcp_torch.ops import Ops

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "Once more: Zoë, 村子"},
    {"role": "assistant", "content": "Zoë said\nyes"},
]
ASKS = "{{% if add_generation_prompt %}}{}{{% endif %}}"
# Each family's shape, and the token that ends an answer. None has generation marks.
SHAPES = {
    "llama 3": (
        "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}<|stop|>\n\n"
        "{{ m.content | trim }}<|eot|>{% endfor %}" + ASKS.format("<|start|>assistant<|stop|>\n\n"),
        "<|eot|>",
    ),
    "qwen": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|eot|>\n{% endfor %}"
        + ASKS.format("<|start|>assistant\n"),
        "<|eot|>",
    ),
    "gemma": (
        "{{ bos_token }}{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}"
        "{% endif %}{% for m in messages %}<|start|>{{ m.role.replace('assistant', 'model') }}"
        "{{ '\n' + m.content | trim }}<|eot|>\n{% endfor %}" + ASKS.format("<|start|>model\n"),
        "<|eot|>",
    ),
    # The system prompt moves to the last user's turn, so no shorter chat is a prefix of this one.
    "mistral": (
        "{{ bos_token }}{% set users = messages | selectattr('role', 'eq', 'user') | list %}"
        "{% for m in messages %}{% if m.role == 'user' %}<|start|> {{ messages[0].content + '\n\n'"
        " if m is sameas users[-1] and messages[0].role == 'system' }}{{ m.content }}<|stop|>"
        "{% elif m.role == 'assistant' %} {{ m.content | trim }}{{ eos_token }}"
        "{% endif %}{% endfor %}",
        "</s>",
    ),
}


def base(folder, template=None, kind="Llama", **changes):
    markers = {"bos": "<s>", "eos": "</s>", "sep": "<|eot|>", "cls": "<|start|>", "pad": "<|stop|>"}
    specials = Specials(markers, ("<s> $A", "<s> $A $B"), in_text=True)
    learn(
        lambda: [json.dumps(CHAT)] * 2, "chat", 300, specials, rcp.Context(1, Path("learnt"), print)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained("learnt/tokenizer")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 304}
    sizes |= {"bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.3}
    sizes |= {"intermediate_size": 24} if kind == "Llama" else {}
    config = getattr(transformers, f"{kind}Config")(**sizes | changes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(Path(folder).absolute())


def write(*records, name="train.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(Path(name).absolute())


def built(pretrained, train, **settings):
    context, model = rcp.Context(1, Path("assets"), print), ChatModel(pretrained=pretrained)
    model.keep_assets(context)
    return model, Chats(train, **settings).build_data(context)


def answers(data, number=0):
    return [text for text, has_loss in data.split("train").spell(number, 0) if has_loss]


def assert_stock_loss(model, stock, batch):
    """Row by row, so the packed rows cannot have seen each other."""
    labels = torch.full((batch.packing.tokens,), -100).index_put((batch.places + 1,), batch.labels)
    sizes = batch.packing.offsets.diff().tolist()
    rows = zip(batch.ids[:, 0].split(sizes), labels.split(sizes), strict=True)
    theirs = sum(stock(ids[None], labels=own[None]).loss * (own >= 0).sum() for ids, own in rows)
    ours = model.eval().summed_loss(batch)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
    (ours + theirs).backward()
    for (name, mine), other in zip(model.named_parameters(), stock.parameters(), strict=True):
        assert (mine.grad - other.grad).norm() <= 1e-3 * other.grad.norm() + 1e-5, name


@pytest.mark.parametrize("shape", SHAPES)
def test_the_answers_and_their_end_token_alone_carry_loss(cli, shape):
    template, end = SHAPES[shape]
    _, data = built(base("base", template), write({"messages": CHAT}))
    assert [text.lstrip() for text in answers(data)] == [f"yes{end}", f"Zoë said\nyes{end}"]
    assert data.tokenizer.id_of(end) == data.stops[0]
    if shape != "gemma":
        stock = transformers.AutoTokenizer.from_pretrained("base")
        ids = data.split("train").found["ids"][0].tolist()
        assert stock.apply_chat_template(CHAT)["input_ids"][: len(ids)] == ids
        asked = stock.apply_chat_template(CHAT[1:2], add_generation_prompt=True)["input_ids"]
        assert data.prompt_ids("Say yes") == asked


def test_every_form_of_a_chat_gives_the_same_example(cli):
    asked, said = CHAT[1:3]
    forms = [
        {"messages": [asked, said]},
        {"conversations": [{"from": "human", "value": "Say yes"}, {"from": "gpt", "value": "yes"}]},
        {"messages": [asked | {"content": [{"type": "text", "text": "Say yes"}]}, said]},
        {"prompt": "Say yes", "completion": "yes"},
        {"prompt": [asked], "completion": [said]},
    ]
    Path("table.csv").write_text("prompt;completion\nSay yes;yes\n")
    files = (write(*forms), str(Path("table.csv").absolute()))
    split = built(base("base", SHAPES["qwen"][0]), files)[1].split("train")
    assert [split.spell(number, 0) for number in range(6)] == [split.spell(0, 0)] * 6


def test_without_a_template_a_completion_follows_its_prompt_and_text_is_kept_whole(cli):
    records = {"prompt": "Say", "completion": " yes"}, {"text": "村" * 9}
    _, data = built(base("base"), write(*records), sequence_tokens=12)
    assert data.split("train").spell(0, 0) == [("<s>Say", False), (" yes</s>", True)]
    assert (
        data.split("train").summary.counts["target tokens"]
        == len(data.tokenizer.encode([" yes"])[0]) + 1 + 28
    )
    assert (
        data.prompt_ids("Say")
        == data.split("train").found["ids"][0].tolist()[: len(data.prompt_ids("Say"))]
    )


def test_chats_on_a_model_without_a_template_get_a_plain_one(cli):
    _, data = built(base("base"), write({"messages": CHAT}))
    assert answers(data) == [" yes</s>", " Zoë said\nyes</s>"]


@pytest.mark.parametrize(
    "messages", [[{"role": "robot", "content": "a"}], [{"role": "user"}], "[", [], ["a"], CHAT[2:3]]
)
def test_a_broken_chat_is_named_or_skipped(cli, messages):
    train, model = (
        write({"messages": CHAT}, {"messages": messages}),
        base("base", SHAPES["qwen"][0]),
    )
    with pytest.raises(rcp.InputError, match=r"train\.jsonl:2: not a chat"):
        built(model, train)[1].split("train")
    assert built(model, train, max_bad_records=1)[1].split("train").summary.examples == 1


@pytest.mark.parametrize("kind", ["Llama", "GPT2", "Gemma2"])
def test_the_loss_and_gradients_are_the_stock_models(cli, kind):
    changes = (
        {"head_dim": 8, "num_key_value_heads": 1, "intermediate_size": 8}
        if kind == "Gemma2"
        else {}
    )
    folder = base("base", SHAPES["qwen"][0], kind, **changes)
    settings, data = built(folder, write({"messages": CHAT[1:3]}, {"messages": CHAT}))
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_stock_loss(
        settings.build_model(data, Ops(), True), stock, data.split("train").load([0, 1], [])
    )


@pytest.mark.parametrize("format", ["transformers", "peft"])
def test_an_export_with_lora_gives_the_runs_replies(cli, format):
    import peft

    settings = {"model.pretrained": base("base", SHAPES["gemma"][0]), "addons.lora.rank": 2}
    settings |= {"data.train": write(*[{"messages": CHAT}] * 9), "optimizer.lr": 0.05}
    cli("run", TINY["finetune_sft"], "--profile=demo", "--out=run", set=settings)
    assert losses("run")[-1] < losses("run")[0]
    cli("export", "run", "--out=export", f"--format={format}")
    folder = "base" if format == "peft" else "export"
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer, options = transformers.AutoTokenizer.from_pretrained(folder), {}
    if format == "peft":
        stock = peft.PeftModel.from_pretrained(stock, "export")
        options = {
            "max_new_tokens": 4,
            "eos_token_id": [1, 2],
            "suppress_tokens": [*range(len(tokenizer), 304)],
        }
    for line in ("Say yes", "Zoë"):
        turn = [{"role": "user", "content": line}]
        inputs = tokenizer.apply_chat_template(
            turn, add_generation_prompt=True, return_tensors="pt"
        )
        added = stock.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :]
        assert rcp.open_run("run").generate([line]) == [tokenizer.decode(added, True).strip()]


@pytest.mark.slow
def test_smollm2_has_the_stock_loss_on_the_kernels(cli):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    except OSError:
        pytest.skip(f"cannot fetch {name}")
    settings = {
        "model.pretrained": name,
        "data.train": write({"messages": CHAT[1:3]}, {"messages": CHAT}),
    }
    (stage,) = tooling.stages(rcp.read_recipe("sft", set=settings))
    data, splits = stage.prepare(context := rcp.Context(1, Path("assets"), print))
    assert answers(data, 1) == ["yes<|im_end|>", "Zoë said\nyes<|im_end|>"]
    place = {"device": "cpu", "precision": "fp32", "recorded": None, "is_deterministic": True}
    ops = stage.call("kernels", "build_ops", context=context, **place)
    model = stage.call("model", "build_model", data=data, ops=ops, context=context, fresh=True)
    assert model.is_fused
    (step,) = islice(splits["train"].plan(None), 1)
    assert_stock_loss(model, stock, splits["train"].load(step.examples, []))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["sft", "seq2seq"])
def test_the_demo_learns_the_grammar(cli, recipe):
    cli("run", recipe, "--profile=demo", "--out=run", set={"data.valid": "none"})
    assert result("run")["metrics"]["test"]["bleu"] > 90
