"""Models inside the libraries that people wrap them in."""

import sys
from types import ModuleType

import pytest
import torch

import unigraph as ug
from twins import Project, around, as_eager, mlp, replays

pytestmark = pytest.mark.paths("native")


def lora_llama(device):
    peft, transformers = map(pytest.importorskip, ("peft", "transformers"))
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=32, **sizes)
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(transformers.LlamaModel(config), lora).to(device).eval()


@replays(5)
def test_a_lora_model_and_its_switch(wrap, rand):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(mlp(rand), lora)
    with torch.no_grad():
        yield from around(rand, wrap(model), model.base_model.disable_adapter_layers)


def test_a_lora_transformer(device):
    model = lora_llama(device)
    fast, mask = ug.graphed(model), torch.ones(1, 1, 3, 3, device=device).tril().bool()
    for _ in range(5):
        ids = torch.randint(32, (1, 3), device=device)
        ours, theirs = (
            each(input_ids=ids, attention_mask=mask, use_cache=False)[0] for each in (fast, model)
        )
        assert torch.equal(ours, theirs)
    assert fast.stats().replays >= 3 and not fast.stats().reasons


@pytest.mark.parametrize("what", ["a layer", "forward"])
def test_inside_a_lightning_fit(device, rand, tmp_path, what):
    lightning = pytest.importorskip("lightning")

    def program(wrap):
        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net, self.gain = mlp(rand), 2.0
                if what == "a layer":
                    self.net = wrap(self.net)
                else:
                    self.forward = wrap(self.forward)

            def forward(self, x):
                return self.net(x) * self.gain

            def training_step(self, batch):
                self.log("loss", loss := self(batch).square().mean())
                return loss

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            accelerator=device.type, devices=1, max_epochs=2, default_root_dir=tmp_path, **quiet
        )
        with torch.enable_grad():
            trainer.fit(task := Task(), torch.utils.data.DataLoader(torch.randn(12, 4), 3))
        yield task.state_dict()

    assert as_eager(program, replays=7).captures == 1


@pytest.mark.parametrize("module", ["transformers.utils.probes", "program"])
def test_only_the_programs_own_import_reaches_jax(rand, monkeypatch, module):
    jax, holder = ModuleType("jax"), ModuleType(module)
    monkeypatch.setitem(sys.modules, "jax", jax)
    monkeypatch.setitem(sys.modules, module, holder)
    source = "def is_traced(x):\n if hasattr(x, 'jax'):\n  import jax\n  return jax.level"
    exec(source, vars(holder))
    fast = ug.graphed(lambda x: x if holder.is_traced(x) else x * 2)
    for call in range(8):
        jax.level = str(call // 4)
        assert torch.equal(fast(x := rand(4)), x * 2)
    assert fast.stats().captures == (2 if module == "program" else 1) and fast.stats().replays >= 5


def test_an_installed_package_reads_with_float(rand, tmp_path):
    source = "def step(u):\n    return u * (0.5 / float(u.abs().max()))\n"
    (folder := tmp_path / "site-packages").mkdir()

    def program(wrap):
        with Project(folder, {"solver.py": source}) as load:
            fast = wrap(load("solver").step)
            yield [fast(rand(4)) for _ in range(10)]

    assert as_eager(program, replays=6).captures == 1
