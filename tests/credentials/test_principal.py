import pytest
from pydantic import ValidationError

from counterfoil.credentials import Principal


def test_permissions_match_exactly():
    ann = Principal("user:ann", ["orders:read", "system:*:*", "*"])
    assert ann.has("orders:read")
    assert not any(map(ann.has, ["Orders:read", "orders", "orders:read:all", "system:user:list"]))


def test_only_three_stars_hold_everything():
    assert Principal("user:root", {"*:*:*"}).has("any:number:of:segments")


def test_a_user_is_stored_in_one_way():
    ann = Principal("user:ann", iter("dcba"), "north")
    stored = '{"id":"user:ann","permissions":["a","b","c","d"],"tenant":"north"}'
    assert ann.model_dump_json() == stored
    assert {Principal.model_validate_json(stored)} == {ann}


@pytest.mark.parametrize(
    "id", ["", " ", "user:", ":ann", "user:*", "group:a#member", "user:ann ", "user:ann\n", "user:a\u200b", 7]
)
def test_an_id_names_one_user(id):
    with pytest.raises(ValidationError, match="id"):
        Principal(id)


@pytest.mark.parametrize("permissions", ["orders:read", [""], [None], [["a"]], {"admin": False}, None])
def test_permissions_are_a_collection_of_names(permissions):
    with pytest.raises(ValidationError, match="permission"):
        Principal("user:ann", permissions)


@pytest.mark.parametrize("tenant", ["", " north", "a\0b"])
def test_a_tenant_is_visible_text(tenant):
    with pytest.raises(ValidationError, match="tenant"):
        Principal("user:ann", tenant=tenant)


@pytest.mark.parametrize("stored", ["{}", '{"id":"user:ann","admin":true}'])
def test_a_damaged_stored_user_is_a_validation_error(stored):
    with pytest.raises(ValidationError):
        Principal.model_validate_json(stored)


@pytest.mark.parametrize("id", ["arn:aws:iam::1:role/x", "a_b.example#EXT#@c.example", "Ann Lee"])
def test_the_refusal_of_an_id_names_the_encoding(id):
    with pytest.raises(ValidationError, match="encode_id"):
        Principal(f"user:{id}")
