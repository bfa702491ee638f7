"""A fit that is stopped again and again is as good as one that is not.

The seed is fixed and every stop falls on a known row, so one build of CmdStan always gives the same
draws. Another build draws others, as another seed would: docs/how-to/stan.md has the margins.
"""

import math
import os
import re
import statistics

import pytest

from support.stan_fits import StanCsv, run_plainly, run_with_stops, stansummary

pytestmark = [pytest.mark.slow, pytest.mark.heavy]

CHAINS, DRAWS = 4, 4000
# Stopped at 40, 90, 130 (back to 100), 301 (250), 380, 480 (450), 750, 970 (950) and 980.
IN_WARMUP = [40, 50, 40, 201, 130, 100, 300, 220, 30]
IN_SAMPLING = [21, 499, 500, 500, 1, 499, 700, 800]


@pytest.mark.parametrize(("model", "metric"), [("eight_schools", "diag_e"), ("shapes", "dense_e")])
@pytest.mark.parametrize("seed", range(1, int(os.environ.get("CKPTORCH_TEST_STAN_SEEDS", 1)) + 1))
def test_a_fit_stopped_17_times_matches_an_uninterrupted_one(
    user, stan_command, model, metric, seed
):
    # CmdStanPy wants each file named, and the metric and the configuration beside them.
    files = ",".join(f"output_{chain + 1}.csv" for chain in range(CHAINS))
    arguments = f"num_samples={DRAWS} num_chains={CHAINS} adapt save_metric=1 algorithm=hmc "
    arguments += f"metric={metric} output file={files} save_cmdstan_config=1"
    command = stan_command(model, arguments, seed)
    user.env["STAN_NUM_THREADS"] = str(CHAINS)
    run_with_stops(user, command, IN_WARMUP + IN_SAMPLING, CHAINS)
    assert user.status()["restores"] == 17
    assert len(re.findall(r"num_samples = [1-9]", user.stdout())) == CHAINS * 9

    paths = sorted(user.dir.glob("output_*.csv"))
    assert [len(StanCsv(path).rows) for path in paths] == [DRAWS] * CHAINS
    stopped = stansummary(paths)
    plain = stansummary(sorted(run_plainly(command, user.root / "plain").glob("*.csv")))
    sampler = {name for name in plain if name.endswith("__")} - {"lp__"}
    varying = [name for name in plain if name not in sampler and plain[name]["StdDev"] > 1e-6]
    assert len(varying) >= 19
    pairs = [(stopped[name], plain[name]) for name in varying]

    r_hat = max(a["R_hat"] for a, _ in pairs)
    errors = max(abs(a["Mean"] - b["Mean"]) / math.hypot(a["MCSE"], b["MCSE"]) for a, b in pairs)
    ratios = [a["ESS_bulk"] / b["ESS_bulk"] for a, b in pairs]
    ess = statistics.geometric_mean(ratios)
    print(f"{model}: R-hat {r_hat:.4f}, {errors:.2f} MCSE, ESS {ess:.2f} (least {min(ratios):.2f})")
    assert r_hat < 1.01
    assert errors < 4
    assert ess >= 0.8

    cmdstanpy = pytest.importorskip("cmdstanpy")
    fit = cmdstanpy.from_output_files(sorted(user.dir.glob("output_*")))
    assert fit.draws().shape[:2] == (DRAWS, CHAINS)
    assert (fit.metric_type, len(fit.step_size)) == (metric, CHAINS)
