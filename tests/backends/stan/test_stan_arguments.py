import pytest

from ckptorch.spec.model import JobSpec
from ckptorch_stan import StanEngine
from ckptorch_stan.arguments import DEFAULTS, parse
from support.stan_fits import StanCsv, run_plainly


def objection(command):
    return StanEngine().objection(JobSpec("job", command, "/"), {})


def test_the_two_files_are_told_apart_in_any_order():
    command = parse(["./m", "output", "file=a b.csv", "method=sample", "data", "file=d=1.json"])
    assert (command["file"], command["data_file"]) == ("a b.csv", "d=1.json")


def test_what_starts_the_model_is_kept():
    assert parse(["nice", "-n", "5", "./m", "sample"]).program == ("nice", "-n", "5", "./m")
    assert parse(["A=1", "./m", "id=2", "sample"]).program == ("env", "A=1", "./m")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("./m optimize", "needs a command like"),
        ("python fit.py", "needs a command like"),
        ("./m sample num_sample=5", "'num_sample=5' is mistyped"),
        ("./m sample file=x.csv", "misplaced"),
        ("./m sample thin=0", "'0' is not a valid value for CmdStan's thin"),
        ("./m sample num_warmup=1e3", "not a valid value"),
        ("./m sample save_warmup=yes", "not a valid value"),
        ("./m sample adapt gamma=0", "not a valid value"),
        ("./m sample num_warmup=0", "engaged=0"),
        ("./m sample adapt engaged=0 save_metric=1", "needs adaptation"),
        ("./m sample adapt term_buffer=0", "no step size is tuned"),
        ("./m sample num_chains=3 output file=a.csv,b.csv", "2 files for 3 chains"),
        ("./m sample >log", "one CmdStan command"),
        ("cd x && ./m sample", "one CmdStan command"),
        ("./m sample\necho done", "one CmdStan command"),
        ("./m sample 'data", "cannot be split"),
    ],
)
def test_what_cannot_be_continued_is_refused(command, cause):
    found = objection(command)
    assert found.fatal and cause in found.reason


@pytest.mark.parametrize(
    "command",
    ["./m sample \\\n  thin=2\n", "./m sample id=$CKPTORCH_TASK num_threads=$(nproc)"],
)
def test_one_shell_command_is_accepted(command):
    assert objection(command) is None


@pytest.mark.parametrize(
    "arguments",
    [
        "num_samples=2 algorithm=fixed_param",
        "num_samples=2 algorithm=hmc engine=static int_time=2 metric=unit_e stepsize_jitter=0.1",
        "num_samples=2 num_warmup=30 save_warmup=1 thin=2 adapt gamma=0.1 delta=0.9 kappa=0.7 t0=9"
        " init_buffer=1 term_buffer=2 window=3 algorithm=hmc engine=nuts max_depth=5"
        " metric=dense_e stepsize=0.5 id=4 init=0 output refresh=7 sig_figs=4 profile_file=p.csv",
    ],
)
def test_cmdstan_reads_the_rewritten_command_as_it_does_the_original(
    stan_command, tmp_path, arguments
):
    original = stan_command("eight_schools", arguments)
    ours, theirs = (
        StanCsv(run_plainly(command, tmp_path) / "output.csv")
        for command in (parse(original).argv({}), original)
    )
    assert (ours.header, ours.rows) == (theirs.header, theirs.rows)


def test_defaults_are_cmdstans(stan_command, tmp_path):
    header = StanCsv(run_plainly(stan_command("eight_schools", ""), tmp_path) / "output.csv").header
    lines = {line.lstrip("# ") for line in header}
    unseen = {
        name for name, value in DEFAULTS.items() if f"{name} = {value} (Default)" not in lines
    }
    assert unseen == {"data_file", "seed"}


@pytest.mark.parametrize(
    "files",
    [
        "output file=out diagnostic_file=d.txt",
        "num_chains=2 id=7 output file=a.b.csv diagnostic_file=.d",
        "num_chains=2 output file=x.tsv,y diagnostic_file=d",
    ],
)
def test_output_files_are_named_as_cmdstan_names_them(stan_command, tmp_path, files):
    arguments = f"num_samples=1 num_warmup=1 adapt save_metric=1 {files} save_cmdstan_config=1"
    words = stan_command("eight_schools", arguments)
    command = parse(words)
    expected = {command.config_path()}
    for chain in command.chain_ids:
        expected |= {command.output_path(name, chain) for name in ("file", "diagnostic_file")}
        expected.add(command.metric_path(chain))
    assert {path.name for path in run_plainly(words, tmp_path).iterdir()} == expected


def test_chains_share_an_init_file_unless_each_has_its_own(tmp_path):
    command = parse(["./m", "sample", "num_chains=2", f"init={tmp_path}/i.json"])
    (tmp_path / "i_1.json").touch()
    assert command.input_path("init", 1) == f"{tmp_path}/i.json"
    (tmp_path / "i_2.json").touch()
    assert command.input_path("init", 2) == f"{tmp_path}/i_2.json"
    assert parse(["./m", "sample", "num_chains=2", "init=0.5"]).input_path("init", 2) == "0.5"
