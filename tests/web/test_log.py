"""The log view shows what a terminal would, and keeps the reader's place."""

import pytest
from playwright.sync_api import expect

from tests.web.steps import fits, link, sign_in

pytestmark = pytest.mark.web

CODES = r"""
printf 'real line\n\repoch 1'; for i in $(seq 3000); do printf '\n\rbatch %d\033[A' $i; done; printf '\n\n'
printf '50%%\r99%%\r\033[0m\n1/9\b\b\b2/9\n\033[1mbold\033(B\033[m\n\033]8;;https://example.org\033\\link\033]8;;\033\\\n'
printf 'x%.0s' $(seq 600); echo
"""
SHOWN = ["real line", "epoch 1", "batch 3000", "99%", "2/9", "bold", "link", "x" * 600]


def set_hidden(page, is_hidden):
    script = """hidden => {
      Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
      document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.evaluate(script, is_hidden)


def test_redraws_and_codes_look_as_on_a_terminal_both_live_and_afterwards(rig, sized):
    rig.add_worker("w")
    job = rig.sh(f"{rig.gate()}; {CODES}")
    sign_in(sized, rig, f"jobs/{job}")
    expect(sized.get_by_role("log")).to_contain_text("began on w")
    rig.flag("go").touch()
    for _ in range(2):
        marked = ["attempt 1 began on w", *SHOWN, "attempt 1 ended: COMPLETED, rc=0"]
        expect(sized.locator(".log .line")).to_have_text(marked)
        assert fits(sized)
        sized.reload()


def test_the_place_holds_while_lines_come_and_the_tab_is_hidden(rig, page):
    rig.add_worker("w")
    job = rig.sh(
        f"seq 2500; {rig.gate('a')}; seq 2501 3500; {rig.gate('b')}; seq 3501 4000; printf open; false"
    )
    sign_in(page, rig, f"jobs/{job}")
    log, line = page.get_by_role("log"), page.locator(".log .line", has_text="777").first
    expect(log).to_contain_text("2500")
    expect(log).to_contain_text("Earlier lines are left out", use_inner_text=True)
    line.scroll_into_view_if_needed()

    def place():
        """Within the log, since the job's first readings add a section above that."""
        return line.evaluate(
            "line => line.getBoundingClientRect().y - line.closest('pre').getBoundingClientRect().y"
        )

    before = place()
    rig.flag("a").touch()
    expect(log).to_contain_text("3500")
    set_hidden(page, True)
    rig.flag("b").touch()
    rig.wait(job)
    set_hidden(page, False)
    expect(log).to_contain_text("ended: FAILED")
    expect(line).to_have_text("777")
    assert 0 < before < 420 and abs(place() - before) < 2
    numbers = [
        int(text) for text in page.locator(".log .line").all_inner_texts() if text.strip().isdigit()
    ]
    assert numbers == list(range(numbers[0], 4001))

    rig.client.retry(job)
    expect(log).to_contain_text("attempt 2 ended")
    with page.expect_download() as download:
        link(page, "Download the whole log").click()
    between = "open\n[gpuq] attempt 1 ended: FAILED, rc=1\n[gpuq] attempt 2 began on w\n1\n"
    assert between in download.value.path().read_text()


def test_each_rank_has_its_log(rig, page):
    for name in "ab":
        rig.add_worker(name, "--network=lab", "--peer-address=127.0.0.1")
    job = rig.sh("echo I am rank $GPUQ_NODE_RANK", nodes=2)
    sign_in(page, rig, f"jobs/{job}")
    expect(page.get_by_role("log")).to_contain_text("I am rank 0")
    link(page, "rank 1").click()
    expect(page.get_by_role("log")).to_contain_text("I am rank 1")
    expect(page.get_by_role("log")).not_to_contain_text("I am rank 0")
