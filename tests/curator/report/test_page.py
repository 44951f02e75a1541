"""report.html, in a real browser."""

import pytest
from playwright.async_api import async_playwright, expect

from benchmarks.rig import QUIET_CHROMIUM
from curator.evaluation.summary import summarise
from curator.report.page import write_page
from replay.actions.tool_calls import tool_step
from replay.records import Call, Control, Message, Verdict
from replay.store.run import read_run, write_run

MARKUP = "</script><img src=x onerror='window.attacked=1'><b>bold</b> [red]x[/red] \x1b[2J"
WON, LOST = (1, 1, 1), (0.75, 0.75, 0.75)
PALEST_TEXT = """() => {
  const rgb = (text) => text.match(/[\\d.]+/g).map(Number);
  const light = (color) => color.slice(0, 3).map((v) => v / 255).map((v) => v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4)
    .reduce((sum, v, i) => sum + v * [0.2126, 0.7152, 0.0722][i], 0.05);
  const ground = (node) => { const c = rgb(getComputedStyle(node).backgroundColor); return c[3] === 0 ? ground(node.parentElement) : c; };
  const written = [...document.querySelectorAll("main *:not(option)")]
    .filter((node) => node.checkVisibility() && [...node.childNodes].some((child) => child.data?.trim()));
  return Math.min(...written.map((node) => {
    const style = getComputedStyle(node), ratio = light(rgb(node.tagName === "text" ? style.fill : style.color)) / light(ground(node));
    return Math.max(ratio, 1 / ratio);
  }));
}"""  # noqa: E501

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
async def browser(needs):
    async with async_playwright() as playwright:
        opened = await playwright.chromium.launch(
            executable_path=needs("chromium", "chromium-browser"), args=QUIET_CHROMIUM
        )
        yield opened
        await opened.close()


@pytest.fixture
async def visit(browser):
    """Opens a run's page. The test fails if the page has an error, or asks for anything but itself."""
    page, events = await browser.new_page(), []
    page.on("request", lambda request: request.url.endswith("/report.html") or events.append(request.url))
    page.on("pageerror", lambda error: events.append(error))
    page.on("console", lambda message: events.append(message.text))

    async def open_page(folder, address=""):
        with read_run(folder) as run:
            await page.goto(write_page(run, summarise(run.rows)).as_uri() + address)
        return page

    yield open_page
    await page.close()
    assert events == []


@pytest.fixture
def mixed(sketch):
    """Two actors, three systems and a control, with every status of a row."""
    first, good, bad = "login()", ["rows = fetch()", "keep(x >= 3)"], ["rows = fetch()", "keep(x > 3)"]
    for n in range(12):
        failure = sketch.failure(f"s{n}_1", [first, *bad], f"Count the songs of year {n}.", actor="AB"[n % 2])
        sketch.row(failure, "Include the bound with `>=`.", WON, LOST, good, bad, system="Sharp")
    a, b, c, d = sketch.records["trajectories"][:4]
    sketch.row(a, "Hurry.", (0, 0, 0), LOST, bad, system="Blunt")
    sketch.row(b, system="Blunt", status="invalid", raw="{oops", reason="it is not JSON")
    sketch.row(c, system="Blunt", status="abstained")
    sketch.row(d, system="Blunt", status="quarantined", reason="the server is down")
    lucky = sketch.failure("lucky/1?x=#% é", [first, *bad], task_id="lucky_1")
    sketch.row(lucky, "Go on.", (1, 0, 0), (1, 1, 0), good, good, system="Blunt")
    stuck = sketch.failure("stuck_1", [first, "x" * 300], "Mend the fence.")
    sketch.row(stuck, "Nearly.", (0.9, 0.9, 0.9), LOST, system="Blunt")
    control = Control(of="Sharp", base_step_id=1, hint_seeds=[101, 102, 103])
    sketch.row(stuck, "Take care.", WON, LOST, system="Sharp / generic hint", control=control)
    sketch.row(a, "Mine.", WON, LOST, good, system="Own hint")
    sketch.failure("untried_1", [first])
    return sketch.save()


async def test_the_answer_comes_first_and_one_row_is_no_winner(visit, mixed):
    page = await visit(mixed)
    await expect(page.locator("section").first).to_have_id("answers")
    await expect(page.locator(".answer:visible h3")).to_have_text(
        ["Sharp: clearly helps", "Own hint: too few cases to say", "Blunt: too few cases to say"]
    )
    marks = page.locator("#systems circle:not(.curves *)")
    assert await marks.count() == 2, "only Sharp has a mark, in each of two plots"
    await expect(page.locator(".curves figcaption")).to_contain_text(["Sharp: failures that pass"] * 3)
    await expect(page.locator("#systems")).to_contain_text("only the N failures that both systems have a row for")
    await expect(page.locator("#systems h3")).to_contain_text(["mean over 2 actors", "failures of A", "failures of B"])
    await expect(page.locator("#unrepaired li")).to_have_text(["stuck_1 Mend the fence. stuck_1"])
    await expect(page.locator(".kind").first).to_contain_text("Writes > in place of >=")
    await expect(page.locator(".kind").first.locator("pre")).to_have_text(["keep(x > 3)", "keep(x >= 3)"])
    await expect(page.locator(".kind").first).to_contain_text("13 failures, 13 repaired (100%)")
    await page.locator(".kind a").first.click()
    await expect(page.locator("#count")).to_contain_text("13 of 15 failures")


async def test_filters_live_in_the_address_and_survive_reload_and_back(visit, mixed):
    page = await visit(mixed)
    listed, effect = page.locator("#list a"), page.locator("#effect")
    await page.select_option("#system", "Blunt")
    await page.select_option("#outcome", "repaired")
    await expect(listed).to_have_text(["lucky/1?x=#% é"])
    await page.go_back()
    await effect.select_option("helped")
    await expect(listed).to_have_text(["stuck_1"])
    await effect.select_option("harmed")
    await page.reload()
    await expect(listed).to_have_text(["lucky/1?x=#% é", "s0_1"])
    await listed.first.click()
    await page.reload()
    await expect(page.locator("#view h1")).to_have_text("lucky/1?x=#% é")
    await page.get_by_role("link", name="Next failure").click()
    await expect(page.locator(".replays h2")).to_have_text("Blunt, seed 101")
    for _ in range(2):
        await page.go_back()
    await expect(effect).to_have_value("harmed")
    await expect(listed).to_have_count(2)

    await page.goto("about:blank")
    await page.go_back()
    await expect(effect).to_have_value("harmed")
    await expect(listed).to_have_count(2)
    for name, found in {"invalid": "s1_1", "abstained": "s2_1", "quarantined": "s3_1"}.items():
        await effect.select_option(name)
        await expect(listed).to_have_text([found])
    await page.click("#clear")
    await page.select_option("#actor", "B")
    await page.locator("#search").press_sequentially("BOUND year 1")
    await expect(page.locator("#count")).to_have_text("6 of 15 failures, 6 of 20 rows")
    await page.go_back()
    await expect(page.locator("#search")).to_have_value("")
    await expect(page.locator("#count")).to_have_text("6 of 15 failures, 8 of 20 rows")


async def test_a_link_opens_a_failure_with_every_repair_and_where_the_branches_part(visit, mixed):
    page = await visit(mixed, "#s0_1")
    await expect(page.locator(".repair h3")).to_have_text(["Own hint", "Sharp", "Blunt"])
    assert len({(await card.bounding_box())["y"] for card in await page.locator(".repair").all()}) == 1
    await page.locator(".repair", has_text="Sharp").get_by_role("link", name="seed 102").click()
    await page.reload()
    await expect(page.locator(".replays h2")).to_have_text("Sharp, seed 102")
    await expect(page.locator(".column")).to_have_text(
        ["Original: failed (75% of tests passed)", "HINT: passed", "BASE: failed (75% of tests passed)"]
    )
    await expect(page.locator(".parting h4")).to_have_text(["Step 2: HINT and BASE part here"])
    await expect(page.locator(".parting pre code")).to_have_text(["keep(x > 3)", "keep(x >= 3)", "keep(x > 3)"])
    await expect(page.locator("mark")).to_have_text([">=", ">"])
    assert "```" not in await page.text_content("#view")

    for name, said in {"s1_1": "{oops", "s3_1": "the server is down", "untried_1": "No system has tried"}.items():
        await page.goto(f"{page.url.partition('#')[0]}#{name}")
        await expect(page.locator("#view")).to_contain_text(said)
    await page.goto(f"{page.url.partition('#')[0]}#nothing%?system=Nobody")
    await expect(page.locator("#unknown")).to_contain_text("no failure “nothing%”")
    await expect(page.locator("#count")).to_contain_text("15 of 15 failures")


async def test_a_link_shows_the_same_once_a_system_is_added(visit, sketch):
    bound = [sketch.failure(f"b_{n}", ["keep(x > 3)"]) for n in range(2)]
    lowest = [sketch.failure(f"m{n}_1", ["max(x)"]) for n in range(3)]
    for failure in bound:
        sketch.row(failure, "Include it.", (1, 0, 0), LOST, ["keep(x >= 3)"], step_id=0, system="Old")
    page = await visit(sketch.save())
    kind = await page.locator(".kind a").first.get_attribute("href")
    for failure, fixed in [*((own, "min(x)") for own in lowest), (bound[0], "keep(x >= 3)")]:
        sketch.row(failure, "Better.", WON, LOST, [fixed], step_id=0, system="New")
    await page.goto("about:blank")
    await visit(sketch.save(), kind)
    await expect(page.locator("#list a")).to_have_text(["b_0", "b_1"])
    await page.goto(f"{page.url.partition('#')[0]}#b_0")
    await expect(page.locator(".replays h2")).to_have_text("Old, seed 101")
    assert page.url.endswith("#b_0?repair=Old&seed=101")


async def test_what_a_link_names_in_vain_gets_a_notice_and_a_task_is_a_link(visit, mixed):
    page = await visit(mixed)
    home, notice = page.url.partition("#")[0], page.locator("#unknown")
    lacking = {"?kind=2": "kind “2”", "?system=X": "system “X”", "s0_1?repair=X": "by “X”", "s0_1?seed=7": "seed “7”"}
    for address, said in lacking.items():
        await page.goto(f"{home}#{address}")
        await expect(notice).to_contain_text(said)
        await expect(notice).to_be_in_viewport()
    await page.goto(f"{home}#lucky_1")
    await expect(page.locator("#view h1")).to_have_text("lucky/1?x=#% é")
    await expect(notice).to_be_hidden()
    await page.get_by_role("link", name="lucky_1").click()
    await expect(page.locator("#count")).to_have_text("1 of 15 failures, 1 of 20 rows, in task lucky_1")


async def test_on_a_phone_a_link_lands_on_its_repair_and_the_next_failure_is_of_the_same_list(visit, sketch):
    hint = "Write:\n```python\nx = 1\n```\nThen use `x`."
    for name, task in (("a", "once"), ("b", "fixed"), ("c", "twice"), ("d", "twice")):
        failure = sketch.failure(name, ["x"], "A long task. " * 80, task_id=task)
        for system in "STUV":
            sketch.row(failure, hint, WON if name == "b" else LOST, LOST, system=system)
    page = await visit(sketch.save())
    await page.set_viewport_size({"width": 390, "height": 700})
    await page.locator("#unrepaired").get_by_role("link", name="d", exact=True).click()
    await page.get_by_role("link", name="Next failure").click()
    await expect(page.locator("#view h1")).to_have_text("a")
    await expect(page.get_by_role("link", name="Next failure")).to_have_count(0)

    home = page.url.partition("#")[0]
    await page.goto("about:blank")
    await page.goto(f"{home}#b?repair=T&seed=102")
    await expect(page.locator(".replays h2")).to_have_text("T, seed 102")
    for shown in (".repair.chosen h3", ".replays h2"):
        await expect(page.locator(shown)).to_be_in_viewport()
    assert await page.locator(".replays q").inner_text() == hint


async def test_the_reason_of_the_check_is_shown_for_each_episode(visit, sketch, invoke):
    failure = sketch.failure("a", ["x"], verdict=Verdict(passed=False, score=0, reason="Order 7 is <b>open</b>."))
    again = {"passed": False, "score": 0, "reason": "Still open."}
    sketch.row(failure, "One.\nTwo.", pairs=[{"seed": 101, "hint": again, "base": again}])
    page = await visit(sketch.save(), "#a")
    said = ["The check: Order 7 is <b>open</b>.", "The check: Still open.", "The check: Still open."]
    await expect(page.locator("#view .reason")).to_have_text(said)
    for arguments in (["report"], ["show"], ["show", "--id", "a"]):
        printed = invoke(*arguments, sketch.folder).stdout
        assert "Order 7 is <b>open</b>." in printed
    assert "One.\nTwo." in printed


async def test_the_keyboard_alone_opens_a_failure_and_comes_back_to_it(visit, mixed):
    page = await visit(mixed, "#?outcome=stuck&at=failures")
    opener = page.locator("#list a")
    for _ in range(9):
        await page.keyboard.press("Tab")
    await expect(opener).to_be_focused()
    await expect(opener).to_have_css("outline-style", "solid")
    await page.keyboard.press("Enter")
    await expect(page.locator("#view h1")).to_be_focused()
    await page.keyboard.press("Shift+Tab")
    await page.keyboard.press("Enter")
    await expect(opener).to_be_focused()


async def test_both_views_fit_a_phone_and_can_be_read_in_light_and_dark(visit, mixed):
    page = await visit(mixed)
    await page.set_viewport_size({"width": 390, "height": 800})
    for address, shown in (("", "#overview"), ("stuck_1", "#view pre:visible"), ("s1_1", ".parting")):
        await page.goto(f"{page.url.partition('#')[0]}#{address}")
        await expect(page.locator(shown).first).to_be_visible()
        await page.evaluate("document.querySelectorAll('details').forEach((node) => (node.open = true))")
        assert await page.evaluate("document.documentElement.scrollWidth") <= 390
        for scheme in ("light", "dark"):
            await page.emulate_media(color_scheme=scheme)
            assert 4.5 <= await page.evaluate(PALEST_TEXT) < 21


async def test_tool_calls_are_shown_with_their_results_and_the_next_turn(visit, sketch):
    calls = [
        Call(name="find", arguments={"who": "Ana"}, result="7"),
        Call(name="pay", arguments="{", result="bad", failed=True),
    ]
    steps = [tool_step("Looking.", calls), tool_step("Done.", [], followup=[Message(role="user", content="Now Ben.")])]
    sketch.failure("shop", steps)
    page = await visit(sketch.save(), "#shop")
    shown = page.locator(".cell > :not(.side)")
    await expect(shown).to_have_text(["Looking.", "find(who='Ana')", "7", "pay({)", "bad", "Done.", "User: Now Ben."])
    await expect(page.locator("pre.error")).to_have_text("bad")


async def test_an_empty_run_says_what_to_do(visit, tmp_path):
    with write_run(tmp_path):
        pass
    page = await visit(tmp_path)
    await expect(page.locator(".note:visible")).to_contain_text("no rows yet")
    await expect(page.locator("#count")).to_have_text("0 of 0 failures, 0 of 0 rows")


async def test_markup_stays_text_in_the_page_and_in_the_terminal(visit, sketch, invoke):
    for name in ("t", MARKUP):
        failure = sketch.failure(name, ["before", MARKUP], MARKUP, actor=MARKUP)
        sketch.row(failure, MARKUP, WON, LOST, [f"new {MARKUP}"], [MARKUP], system=MARKUP, leak=name != "t")
    with write_run(sketch.save()) as run:
        run.note("subject", MARKUP)
    page = await visit(sketch.folder)
    assert MARKUP in await page.text_content("#systems td") and MARKUP in await page.text_content("#kinds")
    await page.check("#leak")
    await page.locator("#list a").first.click()
    await expect(page.locator(".repair")).to_contain_text("gives the answer away")
    assert await page.text_content("#view h1") == MARKUP
    assert await page.locator("img, b").count() == 0 and await page.evaluate("window.attacked") is None
    for arguments in (["report"], ["show"], ["show", "--id", "t"]):
        printed = invoke(*arguments, sketch.folder).stdout
        assert "[red]x[/red]" in printed and "\\x1b[2J" in printed and "\x1b" not in printed


async def test_a_long_list_is_drawn_in_parts_and_keeps_its_length(visit, sketch, make_row):
    rows = (make_row(f"s{n % 25}_{n}", (n % 2, 0, 0), (0, 0, 0), system=name) for name in "XY" for n in range(150))
    sketch.records["rows"] += rows
    page = await visit(sketch.save())
    listed = page.locator("#list > li")
    await expect(page.locator("#count")).to_have_text("150 of 150 failures, 300 of 300 rows")
    await expect(listed).to_have_count(25)
    await page.click("#more")
    await page.reload()
    await expect(listed).to_have_count(125)
    await page.click("#more")
    await expect(page.locator("#more")).to_be_hidden()
    await page.fill("#search", "S24_149")
    await page.click("#list a")
    await expect(page.locator(".column").first).to_contain_text("not in this run")


async def test_a_failure_with_two_mistakes_is_listed_under_both(visit, sketch):
    codes = {"both": ("max", ">"), "bound1": ("min", ">"), "bound2": ("min", ">"), "end": ("max", ">=")}
    for name, (end, sign) in codes.items():
        failure = sketch.failure(name, [f"y = {end}(x)", f"keep = y {sign} 3"])
        sketch.row(failure, name, WON, LOST, ["y = min(x)", "keep = y >= 3"], step_id=0)
    page = await visit(sketch.save(), "#both")
    kinds = page.locator("p:visible", has_text="Kind: ").locator("a")
    await expect(kinds).to_have_text(["Writes > in place of >=", "Writes max in place of min"])
    await kinds.last.click()
    await expect(page.locator("#list a")).to_have_text(["both", "end"])
