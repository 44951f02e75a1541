import json
import random
import string
import uuid

import pytest

from replay.worlds.fresh_values import FreshValues, blurred

A, B, C = (str(uuid.UUID(int=random.Random(seed).getrandbits(128), version=4)) for seed in range(3))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (A, B),
        (A.upper(), B.upper()),
        ("T-5f3a9c1e", "T-07be44d2"),
        ("T-51309417", "T-07be44d2"),
        ("cus_NffrFeUfNV2Hib", "cus_9s6XKzkNRiz8i3"),
        ("V1St-XR8_Z5jdHi6B-myT", "q7Lm2PzK0aYw9cRt4NbEx"),
        ("-rMz8Qp_31xTk0Lw7bVn2A", "Jd4uY6-o9HsGe5iCq_8fZ-"),
        ("Report_20260301_091407", "Report_20260301_091512"),
        ("Order-k3jx9abq0ppq8zzw", "Order-5f3a9c1e7m1c7e2r"),
        ("01ARZ3NDEKTSV4RRFFQ69G5FAV", "01ARZ3NDEM8QWX21C7HJ0PYB4K"),
        ("2026-03-01T09:14:07.123456+00:00", "2026-03-01T09:15:00+00:00"),
        ("2026-03-01 09:14", "2026-03-02 17:41"),
        ("2026-03-01", "2026-03-02"),
        ("Sunday, March 1, 2026", "Tuesday, March 10, 2026"),
        ("Sun Mar  1 09:14:07 UTC 2026", "Tue Mar 10 10:00:01 UTC 2026"),
        ("Sun, 01 Mar 2026 09:14:07 GMT", "Mon, 02 Mar 2026 09:14:08 GMT"),
        ("9:14 AM", "11:02 PM"),
        ("1772356447.25", "1772356501.123456"),
        ("1772356447250", "1772356501123"),
        ("report_20260301_091407.csv", "report_20260301_091512.csv"),
        ("/tmp/tmpk3j_x9ab/notes.txt", "/tmp/tmpqwertyui/notes.txt"),
        ("/tmp/shop-k3j_x9ab/a/run-0ppq8_zz", "/tmp/shop-qwertyui/a/run-m1c7e2rt"),
        ("/tmp/tmp.Xa81LmQz0P", "/tmp/tmp.b7RRt2Yk4c"),
        (f"/tmp/out/{A}.json", f"/tmp/out/{B}.json"),
    ],
)
def test_a_fresh_value_is_mapped_both_ways(old, new):
    fresh = FreshValues(year=2026)
    assert blurred(f"Made {old}.") == blurred(f"Made {new}.")
    assert fresh.match(json.dumps(f"Made:\n{old}."), json.dumps(f"Made:\n{new}.")) is None and fresh
    assert fresh.renew({"use": [old, 7, None]}) == {"use": [new, 7, None]}
    assert fresh.restore(f"({new})") == f"({old})"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("order 7", "order 8"),
        ("balance 12345678", "balance 87654321"),
        ("0.1772356447250123", "0.1872356501123456"),
        ("ORD-0000000a", "ORD-0000000b"),
        ("getCustomerOrder1", "getCustomerOrder2"),
        ("Refund_denied-by-Anna", "Credit_issued-to-Mark"),
        ("administration", "recommendation"),
        ("at 10:00", "at 14:30"),
        ("2026-03-01T10:00:00+01:00", "2026-03-01T14:30:00+01:00"),
        ("born 1990-04-12", "born 1991-06-30"),
        ("/tmp/work/invoice.txt", "/tmp/work/receipt.txt"),
        ("/tmp/work/part1.txt", "/tmp/work/part2.txt"),
        ("/tmp/work/a", "/tmp/work/a/b"),
        (f"{A} is open", f"{B} is closed"),
        (f"{A} {B}", f"{B} {A}"),
        (f"{A} {A}", f"{B} {C}"),
        (f"{A} {B}", f"{C} {C}"),
        (f"{A}", f"{B} {C}"),
        (f"{A}", "2026-03-01 09:14:07"),
    ],
)
def test_any_other_difference_is_shown_and_teaches_nothing(old, new):
    fresh = FreshValues(year=2026)
    difference = fresh.match(old, new)
    assert difference.recorded in old and difference.now in new and difference.recorded != difference.now
    assert not fresh and fresh.renew(old) == old


def test_an_id_keeps_its_partner_and_a_time_need_not():
    fresh = FreshValues()
    assert fresh.match(f"{A} at 09:14:07", f"{B} at 09:20:01") is None
    earlier = fresh.copy()
    assert fresh.match("09:14:07", "09:20:02") is None
    assert fresh.match(A, C) and fresh.match(A, A) and fresh.match(C, B)
    assert (earlier.renew("09:14:07"), fresh.renew("09:14:07")) == ("09:20:01", "09:20:02")


def test_an_id_that_once_stayed_the_same_is_not_fresh():
    fresh = FreshValues()
    assert fresh.match(A, A) is None and not fresh
    assert fresh.match(A, B)


def test_json_values_match_whatever_the_order_of_their_keys():
    fresh = FreshValues()
    assert fresh.match({"at": 1772356447.25, "by": {A: 1}}, {"by": {B: 1}, "at": 1772356501.5}) is None
    assert fresh.renew({A: 1772356447.25}) == {B: 1772356501.5}


def test_a_python_value_that_is_no_json_is_compared_too():
    assert FreshValues().match({(1, 2): A}, {(1, 2): B}) is None
    assert FreshValues().match({(1, 2): A, 3: 0}, {(1, 3): A, 3: 0})


def test_the_difference_is_shown_where_it_is_in_a_long_text():
    difference = FreshValues().match(f"{A} {'x ' * 5000}price 7", f"{B} {'x ' * 5000}price 9")
    assert difference.recorded.endswith("price 7") and difference.now.endswith("price 9") and len(difference.now) < 200


def test_generated_ids_and_folders_are_nearly_always_mapped():
    draw = random.Random(0)

    def made():
        folder = "".join(draw.choices(string.ascii_lowercase + string.digits + "_", k=8))
        call = "".join(draw.choices(string.ascii_letters + string.digits, k=24))
        return f"{draw.getrandbits(32):08x} {draw.getrandbits(128):032x} call_{call} /tmp/run-{folder}/a"

    assert sum(bool(FreshValues().match(made(), made())) for _ in range(1000)) <= 2
