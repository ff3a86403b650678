import json
import os
import stat
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec
from joserfc.jwk import ECKey

from counterfoil.credentials import BadSignature, Grant, Issuer, Keys, KeysError, UnknownKey


def private_pem(key, encryption=None):
    return key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, encryption or pem.NoEncryption())


def token_of(keys):
    return Issuer(keys).mint(None, Grant.root("g", "a", [], 0), task="t", permissions=[], now=0).text


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.keys"


def test_a_seal_verifies_with_public_keys_alone():
    keys = Keys.generate()
    seal, public = keys.sign(b"head"), Keys.from_jwks(keys.jwks())
    public.verify(b"head", seal)
    assert (len(seal), public.can_sign, public.kid) == (73, False, keys.kid)
    for data, damaged in [(b"other", seal), (b"head", seal[:-1]), (b"head", seal[:9] + bytes(64))]:
        with pytest.raises(BadSignature):
            public.verify(data, damaged)
    with pytest.raises(UnknownKey, match=keys.kid):
        Keys.generate().verify(b"head", seal)
    for use in (lambda: public.sign(b"head"), public.rotate, lambda: token_of(public)):
        with pytest.raises(KeysError, match="public only"):
            use()


def test_the_kid_starts_the_rfc_7638_thumbprint():
    keys = Keys.generate()
    assert ECKey.import_key(keys.jwks()["keys"][0]).thumbprint()[:12] == keys.kid


def test_the_key_file_is_private_and_made_only_on_request(path):
    with pytest.raises(KeysError, match=r"runs\.keys"):
        Keys.load(path)
    keys = Keys.load(path, create=True)
    assert Keys.load(path, create=True).kid == keys.kid
    keys.rotate()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(path.parent.iterdir()) == [path]
    path.chmod(0o644)
    with pytest.raises(KeysError, match="chmod 600"):
        Keys.load(path)


@pytest.mark.parametrize("mode", [0o444, 0o644], ids=oct)
def test_a_mounted_secret_is_usable_by_the_settings_that_its_refusal_names(mode, path, monkeypatch):
    kid = Keys.load(path, create=True).kid
    path.chmod(mode)
    monkeypatch.setenv("COUNTERFOIL_KEYS_ALLOW_READABLE", "0")
    with pytest.raises(KeysError, match=r"COUNTERFOIL_KEYS_ALLOW_READABLE=1.*allow_readable=True"):
        Keys.load(path)
    assert Keys.load(path, allow_readable=True).kid == kid
    monkeypatch.setenv("COUNTERFOIL_KEYS_ALLOW_READABLE", "1")
    assert Keys.load(path, create=True).kid == kid


@pytest.mark.parametrize("mode", [0o664, 0o646], ids=oct)
def test_a_key_file_that_others_can_write_is_always_refused(mode, path):
    Keys.load(path, create=True)
    path.chmod(mode)
    with pytest.raises(KeysError, match="other users can write"):
        Keys.load(path, allow_readable=True)


def test_a_rotation_reaches_those_who_read_a_shared_file(path):
    Keys.load(path, create=True)
    path.chmod(0o644)
    service, administrator = (Keys.load(path, allow_readable=True) for _ in range(2))
    administrator.rotate()
    service.refresh()
    assert (service.kid, stat.S_IMODE(path.stat().st_mode)) == (administrator.kid, 0o644)


def share_with_another_group(path):
    group = 12345 if os.geteuid() == 0 else min({*os.getgroups()} - {path.stat().st_gid}, default=None)
    if group is None:
        pytest.skip("needs root, or a user in two groups")
    os.chown(path, -1, group)
    path.chmod(0o640)
    return group


def test_a_rotation_keeps_the_group_that_reads_the_file(path):
    keys = Keys.load(path, create=True)
    group = share_with_another_group(path)
    keys.rotate()
    assert (path.stat().st_gid, stat.S_IMODE(path.stat().st_mode)) == (group, 0o640)


def let_another_user_read(path, kind):
    """Sets Linux's form of u::rw, u:1234:r, g::-, m::r, o::-, and gives it."""
    nobody = 2**32 - 1
    entries = (1, 6, nobody), (2, 4, 1234), (4, 0, nobody), (16, 4, nobody), (32, 0, nobody)
    access_list = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    try:
        os.setxattr(path, f"system.posix_acl_{kind}", access_list)
    except (AttributeError, OSError):
        pytest.skip("needs a file system with Linux's access lists")
    return access_list


def test_a_rotation_takes_no_access_list_from_the_folder(path):
    keys = Keys.load(path, create=True)
    path.chmod(0o640)
    let_another_user_read(path.parent, "default")
    keys.rotate()
    assert "system.posix_acl_access" not in os.listxattr(path)


def test_a_rotation_keeps_an_access_list_whose_mask_looks_like_the_groups_right(path):
    keys = Keys.load(path, create=True)
    access_list = let_another_user_read(path, "access")
    keys.rotate()
    assert os.getxattr(path, "system.posix_acl_access") == access_list


def test_a_rotation_that_may_not_keep_the_group_lets_no_other_in_and_says_so(path, monkeypatch, caplog):
    def refuse(*_):
        raise PermissionError

    keys = Keys.load(path, create=True)
    group = share_with_another_group(path)
    monkeypatch.setattr(os, "chown", refuse)
    keys.rotate()
    assert (Keys.load(path).kid, stat.S_IMODE(path.stat().st_mode)) == (keys.kid, 0o600)
    assert f"chgrp {group} " in caplog.text and "chmod 640 " in caplog.text


def test_processes_that_start_at_once_share_one_key_and_lose_no_rotation(path):
    script = (
        "import sys; from counterfoil.credentials import Keys; Keys.generate(); print(flush=True); input();"
        "keys = Keys.load(sys.argv[1], create=True); print(keys.kid, flush=True); input();"
        "[(keys.rotate(), print(keys.kid)) for _ in range(5)]"
    )
    command = [sys.executable, "-c", script, path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(command, **pipes) as a,
        subprocess.Popen(command, **pipes) as b,
        subprocess.Popen(command, **pipes) as c,
    ):
        processes = (a, b, c)
        for _ in range(2):
            first = {process.stdout.readline().strip() for process in processes}
            for process in processes:
                print(file=process.stdin, flush=True)
        rotated = {kid for process in processes for kid in process.stdout.read().split()}
    assert (len(first), len(rotated)) == (1, 15)
    assert {key["kid"] for key in Keys.load(path).jwks()["keys"]} == first | rotated


def test_threads_lose_no_rotation():
    keys = Keys.generate()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: keys.rotate(), range(20)))
    assert len(keys.jwks()["keys"]) == 21


def test_a_rotation_elsewhere_is_picked_up_and_old_seals_still_verify(path):
    here, signer, there = (Keys.load(path, create=True) for _ in range(3))
    old_seal, old_pem = here.sign(b"old"), json.loads(path.read_text())["signing_key"]
    there.rotate()
    here.verify(b"new", there.sign(b"new"))
    Keys.load(path).verify(b"old", old_seal)
    assert signer.kid != there.kid
    signer.refresh()
    assert signer.kid == there.kid
    assert old_pem.splitlines()[2] not in path.read_text()


def test_rotation_writes_through_a_link(path):
    link = path.with_name("link")
    link.symlink_to(path)
    keys = Keys.load(link, create=True)
    keys.rotate()
    assert link.is_symlink() and Keys.load(path).kid == keys.kid


def test_trusted_keys_are_kept_and_do_not_sign(path):
    keys, other = Keys.load(path, create=True), Keys.generate()
    kid = keys.kid
    keys.trust(other.jwks())
    Keys.load(path).verify(b"x", other.sign(b"x"))
    assert Keys.load(path).kid == kid


def test_a_running_process_outlives_the_loss_of_its_key_file(path):
    keys = Keys.load(path, create=True)
    path.write_text("{")
    with pytest.raises(KeysError, match="damaged"):
        keys.refresh()
    with pytest.raises(UnknownKey):
        keys.verify(b"x", Keys.generate().sign(b"x"))
    path.unlink()
    keys.refresh()
    Keys.from_jwks(keys.jwks()).verify(b"x", keys.sign(b"x"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: "", "damaged.*it is empty"),
        (lambda text: text.replace('"keys"', '// ours\n"keys"'), "line 4 is not JSON"),
        (lambda text: text.replace('"version": 1', '"version": "1"'), "not a whole number"),
        (lambda text: "[]", "damaged"),
        (lambda text: text[:200], "damaged"),
        (lambda text: text.replace("MIG", "!"), "damaged"),
        (lambda text: json.dumps({**json.loads(text), "signing_key": None}), "damaged"),
        (lambda text: json.loads(text)["signing_key"], "from_pem"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer version"),
    ],
)
def test_a_bad_key_file_is_explained_and_left_alone(path, damage, cause):
    keys = Keys.load(path, create=True)
    secret = json.loads(path.read_text())["signing_key"].splitlines()[2]
    path.write_text(damaged := damage(path.read_text()))
    with pytest.raises(KeysError, match=cause) as refusal:
        Keys.load(path, create=True)
    assert secret not in f"{refusal.value!r} {keys!r}"
    assert path.read_text() == damaged


def test_the_host_can_bring_its_own_keys():
    old, new = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    before = Keys.from_pem(private_pem(old))
    public = old.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    as_saved = "\ufeff" + private_pem(new).decode().replace("\n", "\r\n")
    for retired in ([public], public.decode(), before.jwks()):
        keys = Keys.from_pem(as_saved, retired)
        keys.verify(b"x", before.sign(b"x"))
        assert keys.kid != before.kid
    locked = private_pem(old, pem.BestAvailableEncryption(b"pw"))
    assert Keys.from_pem(locked, password=b"pw").kid == before.kid
    for bad, cause in [
        (locked, "password"),
        (public, "private key"),
        (private_pem(ec.generate_private_key(ec.SECP384R1())), "P-256"),
    ]:
        with pytest.raises(KeysError, match=cause):
            Keys.from_pem(bad)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda key: [key], "not a key set"),
        (lambda key: {"keys": ["x"]}, "not a key set"),
        (lambda key: {"keys": []}, "no ES256 key"),
        (lambda key: {"keys": [{"kty": "oct", "k": "AA"}, {**key, "use": "enc"}]}, "no ES256 key"),
        (lambda key: {"keys": [{**key, "d": "AA"}]}, "private"),
        (lambda key: {"keys": [{**key, "x": key["y"]}]}, "not a point"),
        (lambda key: {"keys": [{**key, "x": 7}]}, "not a point"),
        (lambda key: {"keys": [key] * 1001}, "at most 1000"),
    ],
)
def test_a_bad_key_set_is_refused(make, cause):
    with pytest.raises(KeysError, match=cause):
        Keys.from_jwks(make(Keys.generate().jwks()["keys"][0]))


@pytest.mark.parametrize(
    "damage", [{"kty": "ec"}, {"kty": None}, {"crv": "P256"}, {"alg": "ES256 "}], ids=str
)
def test_a_mislabelled_key_is_passed_over_as_in_the_first_release_but_named(damage, caplog):
    good, bad = (Keys.generate().jwks()["keys"][0] for _ in range(2))
    assert Keys.from_jwks({"keys": [good, bad | damage]}).jwks()["keys"] == [good]
    assert f"Key 2 of the set is ignored: its {next(iter(damage))} must be" in caplog.text
    others = [
        bad | {"use": "enc"},
        bad | {"alg": "ECDH-ES"},
        ECKey.generate_key("P-384").as_dict(private=False),
    ]
    assert Keys.from_jwks({"keys": [good, *others]}).jwks() == {"keys": [good]}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_key_file_saved_on_windows_gives_the_same_key(encoding, path):
    kid = Keys.load(path, create=True).kid
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert Keys.load(path).kid == kid


def test_a_key_cannot_pose_as_another():
    keys, other = Keys.generate(), Keys.generate()
    keys.trust({"keys": [{**other.jwks()["keys"][0], "kid": keys.kid}]})
    assert [key["kid"] for key in keys.jwks()["keys"]] == [keys.kid, other.kid]


def test_the_rings_tokens_are_redacted_and_others_are_not(path):
    keys, elsewhere = Keys.load(path, create=True), Keys.load(path)
    ours, theirs = token_of(keys), token_of(Keys.generate())
    elsewhere.rotate()
    assert (
        keys.redact(f"Bearer {ours}. 令牌{token_of(elsewhere)}无效")
        == "Bearer [redacted]. 令牌[redacted]无效"
    )
    assert keys.redact(f"x{ours}{ours} {ours[:-9]} {theirs}") == f"x[redacted] [redacted] {theirs}"


def test_private_keys_are_redacted_however_they_are_quoted(path):
    keys = Keys.load(path, create=True)
    block = json.loads(path.read_text())["signing_key"].strip()
    assert keys.redact(f"a {block} b {block}") == "a [redacted] b [redacted]"
    assert keys.redact(block.replace("\n", "\n> ")) == "[redacted]"
    assert json.loads(keys.redact(path.read_text()))["signing_key"] == "[redacted]\n"
    assert json.loads(keys.redact(json.dumps([block[:150], "kept"]))) == ["[redacted]", "kept"]


def test_redaction_copes_with_a_megabyte_of_near_misses():
    keys = Keys.generate()
    starts = token_of(keys)[:30] * 30_000
    assert keys.redact(starts) == starts
    assert keys.redact("-----BEGIN PRIVATE KEY-----a-b" * 30_000) == "[redacted]-b" * 30_000
