import pytest

from coral.host.doctor import check_git, check_user_mapping


@pytest.mark.parametrize(
    ("found", "ok", "remark"),
    [
        ("No Git", False, True),
        ("git version 2.9.5", False, True),
        ("git version 2.31.8", False, True),
        ("git version 2.32.0", True, True),
        ("git version 2.38.0.rc1", True, False),
        ("git version 3.0.0", True, False),
    ],
)
def test_git_must_be_new_enough_to_ignore_the_operators_settings(found, ok, remark):
    check = check_git(found)
    assert (check.ok, check.detail != found) == (ok, remark)


def test_an_engine_that_maps_users_is_named_as_a_fault():
    usual = ["name=seccomp,profile=builtin", "name=cgroupns"]
    assert not list(check_user_mapping(usual))
    for name in ("rootless", "userns"):
        (check,) = check_user_mapping([*usual, f"name={name}"])
        assert not check.ok and name in check.detail
