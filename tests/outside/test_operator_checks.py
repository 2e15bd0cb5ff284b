"""What is said of a user's operator before anything trains."""

import re
import traceback

import pytest
import torch

import ablations
from ablations import InputError
from ablations.models.spectral.transformer import GLOBAL_SUMMARY
from ablations.operators.checks import head_check
from tests.commands import QUICK, arms, refusal, run_folders, train
from tests.spectral.building import run_of, started

HOME = "tests.outside.operators"
TINY = (*QUICK, "task=synthetic", "model.depth=1", "data.bands=6", "data.patches=4")


def mixer(name, *overrides):
    return "attn=mixer", f"attn.module={HOME}.{name}", *overrides


def subclass(name, *overrides):
    return "attn=full", f"attn._target_={HOME}.{name}", *overrides


def remarks(*overrides):
    return {check.name: check for check in ablations.check_arm(*overrides) if check.outcome != "passed"}


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        (mixer("Multihead", "+attn.options.batch_first=false"), "Samples: .*batch_first=True"),
        (mixer("BatchScaled"), "Samples: .*maximum, mean or norm over the whole batch"),
        (
            mixer("Rotary", "+attn.options.tokens_first=true"),
            r"Shapes: .*gave rotate the shape \[3, 75, 2, 16\]",
        ),
        (mixer("Rotary", "+attn.options.head_dim=8"), "Shapes: .*16 or more"),
        (mixer("Recurrent", "+attn.options.batch_first=false", "attn.over=bands"), "Samples"),
        (mixer("ShutGate"), "Samples"),
        (mixer("Routed", "+attn.options.how=returned"), "Shapes: .*auxiliary loss"),
        (mixer("Routed", "+attn.options.how=kept"), "Shapes: .*self.aux_loss"),
        (mixer("Narrow"), r"Shapes: .*returned the shape \[3, 75, 31\] for an input of shape \[3, 75, 32\]"),
        (mixer("AlwaysDropping"), "Repeats: evaluation is random"),
        (mixer("Unsaved"), "Repeats: .*register_buffer"),
        (mixer("Overflowing"), "Gradients: .*not finite"),
        (mixer("Unseeded"), "Seed: its initialisation ignores the seed: one seed gives two map.bias"),
        (mixer("SelfSeeded"), "Seed: its initialisation ignores the seed: two seeds draw the same"),
        (subclass("HalfCounted"), r"FLOPs: flops\(\) states 667,200 .* counts 1,334,400"),
        (subclass("DoubleCounted"), "FLOPs"),
        (subclass("WrongPairs"), r"FLOPs: attended_pairs\(\) leads to .* Correct attended_pairs"),
    ],
    ids=lambda value: value[1].rpartition(".")[2] if isinstance(value, tuple) else "",
)
def test_a_mistake_fails_its_check_and_no_other(arm, message):
    with pytest.raises(InputError, match=f"nothing was trained.\n{message}[^\n]*$"):
        ablations.check_arm(*arm)


@pytest.mark.parametrize(
    ("arm", "name", "outcome", "words"),
    [
        (mixer("Idle"), "Gradients", "warning", "no gradient reaches spare.weight"),
        (mixer("BatchNormed"), "Samples", "warning", "trainer.accumulate"),
        (
            mixer("Multihead"),
            "Positions",
            "warning",
            "patches, which less sees. For the built-in arms' rotary",
        ),
        (mixer("Recurrent", "attn.over=bands"), "Positions", "warning", "order of patches, which"),
        (subclass("Ropeless"), "Positions", "warning", "Or set model.positions=absolute"),
        (mixer("Fourier"), "FLOPs", "unverified", "To state its FLOPs, give it a method flops(self, tokens)"),
        (mixer("StatedFourier"), "FLOPs", "unverified", "as flops() states them"),
        (mixer("StatedFourier", "+attn.options.share=0.5"), "FLOPs", "warning", "A multiply-add is 2"),
        (mixer("Broadcasting"), "FLOPs", "unverified", "outer product"),
    ],
)
def test_a_doubt_is_said(arm, name, outcome, words):
    check = remarks(*arm)[name]
    assert check.outcome == outcome and words in check.detail


@pytest.mark.parametrize(
    "arm",
    [
        mixer("Hybrid", "attn.over=axial"),
        mixer("Multihead", "model.positions=absolute"),
        subclass("OnTheGrid", "model.positions=absolute"),
        ("attn=mixer", "attn.module=timm.layers.Attention", "model.positions=absolute", "attn.proj_drop=0.1"),
        mixer("Rotary"),
        mixer("Routed", "+attn.options.how=neither", "model.positions=absolute"),
        mixer("Rotary", "+attn.options.head_dim=24", "attn.over=axial"),
        mixer("Rotary", "model.positions=absolute"),
        mixer("Cosine", "model.positions=absolute"),
        mixer("Recurrent", "+attn.options.kind=LSTM"),
        mixer("FixedLength", "+attn.options.tokens=35", "task=synthetic", "data.bands=6", "data.patches=4"),
        mixer("FixedLength", "+attn.options.tokens=70", "task=infill", "infill.bands=6"),
        mixer("Rotary", "task=infill"),
        ("attn=mixer", "attn.module=torch.nn.MultiheadAttention", "model.positions=absolute"),
        ("attn=mixer", "attn.module=torch.nn.GRU", "+attn.options={input_size:@dim,hidden_size:@dim}"),
        ("attn=additive",),
    ],
)
def test_a_sound_operator_passes(arm):
    assert remarks(*arm) == {}


def test_moving_buffers_do_not_pass_for_mixing_samples():
    assert "Samples" not in remarks(*mixer("Normalised"))


def test_a_run_a_study_and_arms_check_all_refuse_before_training(tmp_path, capsys):
    faulty = mixer("Narrow")[1]
    assert "Shapes" in refusal(train, tmp_path, "attn=mixer", faulty)
    for command in (lambda *words: train(tmp_path, *words), lambda *words: arms("check", *QUICK, *words)):
        assert "Failed: Shapes" in refusal(command, "sweep=abc", "seed=0", "attn=less,mixer", faulty)
        assert "Narrow: " in capsys.readouterr().out
    assert not run_folders(tmp_path)


def test_blindness_is_no_handicap_beside_a_blind_baseline(capsys):
    assert "sees every order that mean sees" in printed_checks(
        capsys, "attn=mean,mixer", mixer("PerToken")[1]
    )


def test_a_blind_mixer_meets_a_rotary_arm_only_if_the_plan_says_so(capsys):
    def failures(*arms, common=()):
        """The same whichever arm is the baseline."""
        tasks = {str(index): run_of(*TINY, *arm, *common).task for index, arm in enumerate(arms)}
        (found,) = {tuple(one.name for one in task.group_checks(tasks)) for task in tasks.values()}
        return found

    blind, full, mean = mixer("Multihead"), ["attn=full"], ["attn=mean"]
    words = "attn=mean,full,mixer", blind[1], "plan.baseline=mean"
    assert "Failed: Positions" in refusal(printed_checks, capsys, *words)
    assert re.search("rotate.*model.positions=absolute", " ".join(capsys.readouterr().out.split()))
    assert "failed" not in printed_checks(
        capsys, "attn=full,mixer", blind[1], "plan.varies=[attn,model.positions]"
    )
    assert failures(mean, full, blind) == ("Positions",)
    assert not failures(full, blind, common=["model.positions=absolute"])
    assert not failures(mean, blind)
    assert not failures(full, mixer("Rotary"), mixer("Rotary", "attn.over=bands"))


def test_a_mixer_is_tried_on_the_longest_input_before_training():
    short, long = (
        run_of(*mixer("Positioned", f"+attn.options.longest={n}")).arm_checks() for n in (1004, 1005)
    )
    assert short[-1].outcome == "failed" and "200 bands" in short[-1].detail
    assert all(check.outcome != "failed" for check in long)


def test_a_width_that_was_left_at_its_default_is_named():
    with pytest.raises(RuntimeError, match=r"\+attn.options.hidden_size=@dim"):
        ablations.check_arm(*mixer("WideByDefault"))


@pytest.mark.parametrize(("early", "line"), [(False, "_, _ = x.shape"), (True, "self.second = [dim]")])
def test_an_exception_in_the_users_code_keeps_its_traceback(tmp_path, early, line):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        train(tmp_path, *mixer("Crashing", f"+attn.options.early={early}"))
    assert not isinstance(caught.value, InputError)
    assert line in "".join(traceback.format_exception(caught.value))


def test_a_mixer_of_one_length_is_told_the_number_of_tokens():
    with pytest.raises(RuntimeError, match=r"(?s)\[3, 75, 32\], from 14 bands and 4 patches.*in the checks"):
        ablations.check_arm(*mixer("FixedLength", "+attn.options.tokens=81"))


def test_a_constructor_that_asserts_is_told_how_to_get_its_arguments():
    with pytest.raises(AssertionError, match=r"(?s)depth must be given.*Asserting\(dim=32\).*\+attn.options"):
        ablations.check_arm(*mixer("Asserting"))


def test_a_subclass_without_a_formula_is_counted_and_told_what_to_write():
    (check,) = (one for one in ablations.check_arm(*subclass("WithinBands")) if one.name == "FLOPs")
    assert check.outcome == "passed" and "attended_pairs(self, bands, patches, patch_grid)" in check.detail
    custom, built_in = (run_of(*arm).task for arm in (subclass("WithinBands"), ["attn=patches"]))
    assert custom.costs(custom.module("finetune")) == built_in.costs(built_in.module("finetune"))


@pytest.mark.parametrize(
    ("arm", "patch_sees", "whole_sees"),
    [
        (mixer("Recurrent"), False, False),
        (mixer("OneWayFilter"), False, False),
        (mixer("Rotary", "attn.over=patches"), False, False),
        (mixer("Rotary", "attn.over=bands"), True, False),
        (mixer("Rotary", "attn.over=axial"), True, True),
    ],
)
def test_a_head_that_sees_nothing_is_named(arm, patch_sees, whole_sees):
    run = run_of(*arm, "finetune.readout=cls")
    check = run.arm_checks()[-1]
    assert (check.name, check.outcome) == ("Head", "passed" if patch_sees else "warning")
    whole = head_check(run.task.under_test(run.config, run.hardware), GLOBAL_SUMMARY)
    assert whole.outcome == ("passed" if whole_sees else "warning")


def printed_checks(capsys, *overrides):
    arms("check", *TINY, *overrides)
    return " ".join(capsys.readouterr().out.split())


def test_only_a_setting_without_effect_is_named(capsys):
    options = (f"+attn.options.{values}" for values in ("idle=0,1", "slope=1,2", "detach=false,true"))
    printed = printed_checks(capsys, *mixer("Gate", *options, "finetune.lr=0.1,0.2"))
    assert re.findall(r"changing (.*?) has no effect", printed) == ["attn.options.idle"]
    printed = printed_checks(capsys, "attn=mean,mixer", mixer("Heads")[1], "model.num_heads=1,2")
    assert re.findall(r"'(\w+) num_heads=2' give the same", printed) == ["mean"]


def test_stated_flops_serve_a_budget_but_unknown_ones_do_not(capsys):
    study = ("attn=full,mixer", "plan.match=flops", "finetune.steps=500")
    assert "Budget passed" in printed_checks(capsys, *study, mixer("Cosine")[1])
    printed = printed_checks(capsys, *study, mixer("StatedFourier")[1])
    assert "Budget unverified" in printed and "StatedFourier as stated" in printed
    assert "method flops()" in refusal(printed_checks, capsys, *study, mixer("Fourier")[1])


def test_a_subclass_that_refuses_a_setting_gets_a_message_with_its_line():
    with pytest.raises(InputError, match=r'(?s)operators.py", line \d+, in __init__.*qk_norm is not offered'):
        ablations.check_arm(*subclass("OnTheGrid", "attn.qk_norm=true"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["attn=mixer"], "attn.module has no default"),
        (["attn=mixer", "attn.module=mine.py"], "such as mine.Gated"),
        (["attn=mixer", "attn.module=nowhere.Mine"], "Cannot import attn.module=nowhere.Mine"),
        (mixer("Absent"), "has no attribute 'Absent'"),
        (mixer("OnTheGrid"), "is a GridAttention"),
        (["attn=mixer", f"attn.module={HOME}"], "is a module, not a class"),
        (mixer("PerToken", "attn.over=rows"), "must be grid or bands or patches or axial"),
        (mixer("PerToken", "+attn.options.kernel=3"), "unexpected keyword argument 'kernel'"),
        (mixer("PerToken", "attn.options.kernel=3"), r"with a plus: \+attn.options.kernel"),
        (mixer("PerToken", "attn.options={kernel:3}"), r"with a plus: \+attn.options"),
        (mixer("PerToken", "+attn.options.act._target_=torch.nn.ReLU"), "plain values"),
        (["attn=mixer", "attn.module=torch.nn.Linear"], r"missing .*in_features.*\+attn.options.NAME"),
        (
            ["attn=mixer", "attn.module=torch.nn.GRU"],
            r"Add \+attn.options.input_size=@dim \+attn.*hidden_size=@dim",
        ),
        (mixer("Wrapping"), r"missing 1 required .*operators.py, line \d+\). Add \+attn.options.dim=@dim"),
        (mixer("HeadsByOptions", "+attn.options.kernel=3"), "unexpected keyword argument 'kernel'"),
        (mixer("Configured"), r"return Configured\(config=Sizes\(d_model=dim, layers=...\)\)"),
        (mixer("Masked"), "forward also needs mask"),
        (mixer("Rotary", "model.num_heads=8"), "Widen the heads"),
        (["attn.module=mine.Gated"], "Add the arm that takes it, attn=mixer"),
        (["+attn.options.kernel=3"], "attn=less is no mixer"),
    ],
)
def test_a_mistake_in_naming_it_gets_a_message(overrides, message):
    with pytest.raises(InputError, match=message):
        ablations.check_arm(*overrides)


def operator_of(*overrides):
    torch.seed()  # as in a new process
    return started(*overrides).network.encoder.operator


@pytest.mark.parametrize("arm", [mixer("Hybrid"), subclass("OnTheGrid")], ids=["mixer", "subclass"])
def test_the_seed_fixes_bare_parameters_and_buffers(arm):
    first, again, other = (operator_of(*arm, f"seed={seed}").state_dict() for seed in (0, 0, 1))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    drawn = [name for name, value in first.items() if len(value.unique()) > 1]
    assert len(drawn) >= 3 and not any(torch.equal(first[name], other[name]) for name in drawn)


def test_a_custom_initialisation_is_kept_and_shared_names_still_share_theirs():
    assert (operator_of(*mixer("Hybrid")).mixers["grid"].first.bias == -2).all()
    own, full = operator_of(*subclass("OnTheGrid")), operator_of("attn=full")
    assert (own.proj.bias == 0.5).all() and torch.equal(own.proj.weight, full.proj.weight)
