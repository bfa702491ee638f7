"""Small jobs for the engine contract. Each can be advanced at will, and knows its right result."""

from support.jobs import program
from support.stan_fits import StanCsv, write_gated_job


def stepper_lines(steps):
    values = [pow(48271, step, 2147483647) for step in range(1, steps + 1)]
    return list(enumerate(values, 1))


class Stepper:
    """tests/programs/stepper.py, which ends with the status 7."""

    FIXTURES = ()
    STEPS = 8

    def __init__(self, user, engine):
        self.user = user
        self.engine = engine
        self.step = 0

    def command(self, *options):
        return program("stepper", self.STEPS, "--status=7", *options)

    def submit(self, command=None, **keys):
        self.user.allow(0)
        keys["checkpoint"] = {"every": "never", **keys.get("checkpoint", {})}
        self.user.submit(command or self.command(), engine=self.engine, **keys)

    def advance(self):
        """Returns once the job has done more work, and is not at its end."""
        self.step += 1
        self.user.allow(self.step)
        self.user.wait_for_output(f"step {self.step}:")

    def finish(self, exit_code=7):
        """Let the job end, check that its result is an uninterrupted run's, and give its status."""
        self.user.allow(self.STEPS)
        status, lines = self.user.wait(), stepper_lines(self.STEPS)
        assert status["exit_code"] == exit_code, self.user.log()
        assert self.user.stdout() == "".join(f"step {step}: {value}\n" for step, value in lines)
        written = (self.user.dir / "steps.txt").read_text()
        assert written == "".join(f"{step} {value}\n" for step, value in lines)
        return status


class StanFit:
    """Eight schools, which draws only as many rows as it is allowed."""

    FIXTURES = ("stan_command",)
    WARMUP, DRAWS = 20, 400

    def __init__(self, user, engine):
        self.user = user
        self.engine = engine
        self._allowed = 0
        self._output = user.dir / "output.csv"

    def submit(self, stan_command):
        self.user.allow(0)
        arguments = f"num_warmup={self.WARMUP} num_samples={self.DRAWS}"
        self.user("submit", write_gated_job(self.user, stan_command("eight_schools", arguments)))

    def advance(self):
        before = self._draws()
        self._allowed += 30
        self.user.allow(self._allowed)
        self.user.until(lambda: self._draws() > before, "more draws")

    def finish(self):
        self.user.allow(10**9)
        status = self.user.wait()
        assert status["exit_code"] == 0, self.user.log()
        assert len(StanCsv(self._output).rows) == self.DRAWS
        return status

    def _draws(self):
        return self._output.read_text().count("\n-") if self._output.exists() else 0
