import pytest

HEADER = 'families = ["sinusoid"]\nlearners = ["maml", "random"]\n'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "episods = 5", "Unknown key 'episods'. Did you mean 'episodes'?"),
        (HEADER + "Seeds = 2", "Did you mean 'seeds'?"),
        ('family = "sinusoid"\nlearners = ["maml"]', "Did you mean 'families'?"),
        ('learners = ["maml"]', "needs families"),
        (HEADER + "episodes = 0", "episodes cannot be 0"),
        (HEADER + 'shots = "1-5"', "Write 5, or 2,5,20, or 1:10"),
        (HEADER + "train.lrr = 1", "Did you mean 'train.lr'?"),
        (HEADER + "[learner]\ninner_step = 1", "Did you mean 'learner.inner_steps'?"),
        (HEADER + "family.nois = 1", "Did you mean 'family.noise'?"),
        (HEADER + "family.shear = 1", "family.shear needs images"),
        (HEADER + "train.seed = 1", "Set `seeds`"),
        (HEADER + "ways = 5", "ways applies to none"),
        (HEADER + "[sweep]\ntrain.lr = [0.1, -1]", "train.lr cannot be -1"),
        (HEADER + "[sweep]\nlr = [0.1]", "needs its group"),
        (HEADER + "[sweep]\ntrain.lr = [0.1, 0.1]", "without duplicates"),
        (HEADER + "[sweep]\nfamily.shots = [1, 2]", "Set `shots` for the test grid"),
        (HEADER + "[test_sweep]\ntrain.lr = [0.1]", "belongs in `sweep`"),
        (HEADER + '[test_sweep]\nlearner.backbone = ["fourier"]', "weights do not fit"),
        (HEADER + "[variants.maml]\nstep = 1", "Did you mean 'variants.maml.steps'?"),
        (HEADER + "[variants.maml]\nlearner.width = 1", "Unknown option 'variants.maml.learner.width'"),
        (HEADER + "[variants.maml]\nfamily.noise = 1", "cannot change the family"),
        (HEADER + '[variants.quick]\nbase = "maml"', "variants.quick is in none of"),
        (HEADER.replace("maml", "quik") + '[variants.quick]\nbase = "maml"', "Did you mean 'quick'?"),
        (HEADER + 'choose = ["train.l"]\n[sweep]\ntrain.lr = [0.1, 1]', "Did you mean 'train.lr'?"),
        (HEADER + 'choose = ["family.noise"]\n[sweep]\nfamily.noise = [0, 1]', "changes the test episodes"),
        (HEADER + "seeds = 1000\n[sweep]\ntrain.tasks = [1, 2, 3, 4, 5, 6]", "the maximum is 10,000"),
        (HEADER + 'seeds = 100\nshots = "1:10000"', "the maximum is 200,000"),
        (HEADER + "steps = 3\ntrain.steps = 4", "the same option"),
        (HEADER + "choose = true", "nothing to choose among"),
        (HEADER + 'choose = true\nsplit = "val"', "Use another split"),
        (HEADER + "sweep.train.lr = [1, 2]\nvariants.maml.train.lr = 3", "both set and swept"),
        (HEADER.replace('"maml", ', "") + "sweep.train.lr = [1, 2]", "none of these learners is trained"),
        (HEADER.replace("sinusoid", "glyphs") + 'test_sweep.family.sampler = ["meta-dataset"]', "name it in test_on"),
        (HEADER + "seeds = ", "not valid TOML"),
        (HEADER + "a = " + "[" * 5000 + "]" * 5000, "not valid TOML"),
        (HEADER + "#" * 2**20, "over 1 MiB"),
        ('families = ["bandit"]\nlearners = ["protonet"]', "Nothing in this study can run"),
    ],
    ids=lambda text: text[-30:],
)
def test_invalid_study_is_rejected_before_any_output(text, message, cli, tmp_path):
    (tmp_path / "study.toml").write_text(text)
    status, _, errors = cli("run study.toml --out out")
    assert status == 2
    assert message in errors
    assert not (tmp_path / "out").exists()
