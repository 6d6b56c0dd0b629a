import html

import pytest
from playwright.sync_api import expect

from tests.support import wait_until
from workbench.samplers.catalogue import NUMBA, example_source

pytestmark = pytest.mark.browser


def marked_lines(tab):
    return tab.page.locator(".ace_gutter-cell.ace_error:visible").all_inner_texts()


def downloaded(tab, button):
    with tab.page.expect_download() as download:
        tab.press(button)
    return download.value.path().read_text()


def test_edits_run_and_no_fault_takes_the_page_down(visit, server):
    tab, other = visit(server.url), visit(server.url)
    assert not tab.page.evaluate("'ace' in window"), "the first tab must not load the editor"
    tab.press("Editor")
    tab.type("Timeout", "1")
    tab.wait_for("emulating CUDA")
    tab.wait_for_change("Sampled beside target")
    tab.sees("Arguments: state,probs,actions,threads,k")
    tab.page.locator(".ace_editor:visible").click()
    for key in ("Escape", "Tab", "Tab"):  # The second Tab passes the marks in the gutter.
        tab.page.keyboard.press(key)
    expect(tab.page.get_by_role("button", name="Compile and run")).to_be_focused()

    def edit(right, wrong):
        tab.compile(example_source().replace(right, wrong))

    edit("int action = -1;", "int action = <img src=x onerror=alert(1)>;")
    tab.sees("editor.cu:18: error: expected")
    tab.sees("<img src=x")
    wait_until(lambda: marked_lines(tab) == ["18"])

    edit("probs + i * k", "nullptr")
    tab.sees(r"Fail \(kernel.crash\).*line 13.*null pointer")
    wait_until(lambda: marked_lines(tab) == ["13"])
    tab.sees(r"Audit failed\.[^$]*kernel.crash: editor.cu, line 13")
    edit("actions[i] = action;", "float* all = new float[1ll << 36]; actions[i] = all[i];")
    tab.sees("274,877,906,944 bytes")
    edit("actions[i] = action;", "while (true) {}")
    before = other.count()
    tab.sees(r"Fail \(kernel.hang\).*line 24")
    wait_until(lambda: other.count() > before)
    other.page.context.close()

    edit("states[i] = state;", "")
    tab.sees(r"Fail \(sampler.bias\)")
    tab.open("Randomness", "stream of its own")
    tab.sees(r"Fail \(stream.frozen\).*local copy")
    tab.press("Built-in")
    wait_until(lambda: "emulating" not in tab.status.inner_text())


def test_a_numba_kernel_that_hangs_or_crashes_costs_only_its_own_process(visit, server):
    tab, other = visit(server.url), visit(server.url)
    tab.press("Editor")
    tab.write("// mine\n" + example_source())
    tab.press("^Numba")
    expect(tab.page.locator(".ace_line:visible").first).to_have_text("import math")

    def edit(right, wrong):
        assert right in example_source(NUMBA)
        tab.compile(example_source(NUMBA).replace(right, wrong))

    edit("action = -1", "action = <img src=x onerror=alert(1)>")
    tab.sees("editor.py:18: error: invalid syntax")
    wait_until(lambda: marked_lines(tab) == ["18"])

    edit("actions[i] = action", "while k > 0: actions[i] += 1")
    before = other.count()
    tab.sees(r"Fail \(kernel.hang\).*editor.py, line 24")
    wait_until(lambda: marked_lines(tab) == ["24"])
    wait_until(lambda: other.count() > before)
    edit("threads, k = rows.shape", "import ctypes; ctypes.string_at(0)")
    before = other.count()
    tab.sees(r"kernel.crash[^$]*editor.py, line 30")
    wait_until(lambda: marked_lines(tab) == ["30"])
    wait_until(lambda: other.count() > before)
    assert "worker process died" not in other.page.locator("body").inner_text()
    other.page.context.close()

    edit("import math", "import math  # healthy")
    tab.sees("Sampler: editor.py")
    tab.wait_for("Running.*emulating CUDA")
    tab.wait_for_change("Sampled beside target")
    tab.sees(r"Auditing\.|Audit (passed|inconclusive)")
    report = downloaded(tab, "HTML report")
    assert "workbench audit editor.py:sample" in report
    assert "import math  # healthy" in report

    tab.reload()
    expect(tab.page.locator(".ace_line:visible").first).to_contain_text("# healthy")
    tab.press(r"^CUDA C\+\+")
    expect(tab.page.locator(".ace_line:visible").first).to_have_text("// mine")


def test_uncompiled_text_is_kept_and_can_be_saved(visit, start_server, tmp_path):
    def shows(text):
        expect(tab.page.locator(".ace_line:visible").first).to_have_text(text)

    server, mine = start_server(), "// mine <b>\n" + example_source()
    tab = visit(server.url)
    tab.press("Editor")
    tab.sees("Sampler: editor.cu")
    tab.write(mine)
    tab.open("Randomness", "stream of its own")
    shows("// mine <b>")
    tab.press("Built-in")
    tab.sees("Sampler: workbench")
    tab.press("Editor")
    tab.sees("The editor's text has changed")
    tab.reload()
    shows("// mine <b>")
    tab.sees("The editor's text has changed")

    server.stop()
    tab.press("Look at the page")
    tab.write(mine := mine.replace("mine", "typed alone"))
    server.start()
    tab.reload()
    shows("// typed alone <b>")
    assert downloaded(tab, "Download") == mine
    assert f'<div class="code">{html.escape(mine)}' in downloaded(tab, "HTML report")
    tab.press("Start from the example")
    shows("#include <curand_kernel.h>")
    tab.press("Bring back my earlier text")
    shows("// typed alone <b>")

    (path := tmp_path / "kernel.cu").write_text("precious")
    tab.press("Save as a file…")
    tab.press("^Save")
    tab.sees("exists, with another text")
    assert path.read_text() == "precious"
    tab.press("Replace it")
    tab.sees("Saved as")
    assert path.read_text() == mine
    tab.choose_file(f'"{path}"')
    tab.sees(r"Sampler: .*kernel.cu:sample")


def test_an_untrusted_visitor_gets_the_gallery_but_no_editor(visit, server):
    tab = visit(server.guest_url)
    tab.press("Editor")
    tab.sees("Only a trusted visitor may compile code")
    assert tab.page.locator(".ace_editor").count() == 0
    tab.choose_broken("no bounds test")
    tab.sees(r"Fail \(kernel.out-of-bounds\)")


def test_the_server_refuses_source_that_an_untrusted_visitor_sends_anyway():
    from workbench.samplers.settings import SamplerSettings
    from workbench.views.common.form import SettingsForm

    applied, held = [], []
    # With no request, nobody is trusted.
    form = SettingsForm(SamplerSettings(), applied.append, held.append)
    form.fill({"source": example_source(), "seed": 3})
    assert (applied, form.asked.source, held[-1].refused) == ([], "", True)
    assert "trusted" in form.errors["source"]
