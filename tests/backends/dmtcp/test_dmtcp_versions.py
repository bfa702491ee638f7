"""A site's module may hold any version of DMTCP."""

import json
import os


def test_version_2_is_refused_in_words_before_it_is_used(user):
    module = user.root / "module"
    module.mkdir()
    for name in ("launch", "coordinator"):
        (module / f"dmtcp_{name}").write_text(
            f'#!/bin/sh\necho "$*" >> {module}/calls\necho "dmtcp_{name} (DMTCP) 2.6.0"\n'
        )
        (module / f"dmtcp_{name}").chmod(0o755)
    user.env |= {"PATH": f"{module}:{os.defpath}", "XDG_CACHE_HOME": str(user.root)}
    user.env["XDG_DATA_HOME"] = str(user.root)

    refusal = "DMTCP 2.6.0 is too old. ckptorch needs 3.0 or newer"
    assert refusal in user("submit", user.write_job("true", engine="dmtcp"), status=2).stderr
    findings = json.loads(user("doctor", "--json", status=None).stdout)["findings"]
    dmtcp = next(each for each in findings if each["name"] == "dmtcp")
    assert dmtcp["ok"] is False and refusal in dmtcp["message"] and "DMTCP 4.2" in dmtcp["advice"]
    assert set((module / "calls").read_text().splitlines()) == {"--version"}
