from ckptorch_criu.session import errors_in


def test_the_cause_is_not_buried_by_start_up_noise_or_by_what_follows_from_it():
    errors = [
        "rlimit: Can't setup RLIMIT_NOFILE for self: Operation not permitted",
        "Can't open file work/input on restore: No such file or directory",
        *(f"{pid} exited, status=1" for pid in range(100, 130)),
        "Restoring FAILED.",
    ]
    shown = errors_in("".join(f"Error (criu/files.c:1): {each}\n" for each in errors)).split(" | ")
    assert (shown[0], shown[-1], len(shown)) == (errors[1], errors[-1], 8)
