// One file of a script's run, with its blamed lines marked. Source is only ever set as text.
const STYLE = `
  .bar { display: flex; gap: 10px; align-items: center; margin: 6px 0 4px; }
  h2 { margin: 0; font-size: 15px; }
  select { min-width: 0; padding: 3px 6px; border: 1px solid #8a939b88; border-radius: 4px;
           font: inherit; font-size: 13px; color: inherit; background: none; }
  option { color: #222; background: white; }
  .remark { margin-bottom: 4px; font-size: 12.5px; opacity: 0.8; overflow-wrap: anywhere; }
  .source { position: relative; max-height: max(260px, 100vh - 330px); overflow: auto; padding: 4px 0;
            border-radius: 4px; font: 11.5px/1.45 monospace; background: #8a939b22; counter-reset: line; }
  .source:empty { display: none; }
  .source > div { --tone: transparent; padding: 0 6px 0 7.5ch; text-indent: -7.5ch; white-space: pre-wrap;
                  overflow-wrap: anywhere; border-left: 4px solid var(--tone);
                  background: color-mix(in srgb, var(--tone) 25%, transparent); }
  .source > div::before { content: counter(line); counter-increment: line; display: inline-block;
                          width: 4.5ch; margin-right: 1.5ch; text-indent: 0; text-align: right; opacity: 0.6; }
  .source > .of-note { --tone: #8a939b; }
  .source > .of-warning { --tone: #e69f00; }
  .source > .of-error { --tone: #d55e00; }
  .source > .chosen:not(.marked) { --tone: #8a939b; }
  .source > .chosen { outline: 2px solid var(--tone); outline-offset: -2px; }
  .source b { display: block; text-indent: 0; line-height: 1.6; }`

export function render({model, el}) {
  el.innerHTML = `<style>${STYLE}</style>
    <div class="bar"><h2>Source</h2><select aria-label="File of the source"></select></div>
    <div class="remark"></div><div class="source" tabindex="0" role="region" aria-label="Source"></div>`
  const [menu, remark, box] = ["select", ".remark", ".source"].map((s) => el.querySelector(s))
  menu.onchange = () => model.send_msg({file: menu.value, line: 0})

  let text = null
  let turn = null
  const drawText = () => {
    if (text == (text = model.text)) return
    const lines = text ? text.replace(/\n$/, "").split("\n") : []
    box.replaceChildren()
    for (const textContent of lines) box.append(Object.assign(document.createElement("div"), {textContent}))
  }
  const goToLine = () => {
    if (turn == model.shown.turn || !box.clientHeight) return
    const row = box.querySelector(".chosen")
    box.scrollTop = row ? row.offsetTop - box.clientHeight / 3 : 0
    if (turn != null && model.shown.is_asked) (row ?? menu).scrollIntoView({block: "nearest"})
    turn = model.shown.turn
  }
  const draw = () => {
    const {files = [], file, marks = [], line} = model.shown
    drawText()
    menu.replaceChildren(...files.map(([path, name]) => new Option(name, path, false, path == file)))
    remark.textContent = model.shown.remark ?? ""
    box.querySelectorAll("b").forEach((label) => label.remove())
    box.querySelectorAll("[class]").forEach((row) => row.removeAttribute("class"))
    for (const [number, severity, textContent] of marks) {
      box.children[number - 1]?.classList.add("marked", `of-${severity}`)
      box.children[number - 1]?.append(Object.assign(document.createElement("b"), {textContent}))
    }
    box.children[line - 1]?.classList.add("chosen")
    goToLine()
  }
  draw()
  model.on("shown", draw)
  model.on("text", draw)
  new ResizeObserver(goToLine).observe(box)

  // Findings are drawn by other components, whose buttons name their lines (see `line_button`).
  const choose = (event) => {
    const path = event.composedPath()
    const card = path.find((node) => node.matches?.(".card"))
    const isReading = path.some((node) => node.matches?.("details > summary")) || String(getSelection())
    const button = path.find((node) => node.matches?.(".to-line")) ?? (!isReading && card?.querySelector(".to-line"))
    if (button && menu.checkVisibility()) model.send_msg({file: button.dataset.file, line: Number(button.dataset.line)})
  }
  document.addEventListener("click", choose)
  model.on("remove", () => document.removeEventListener("click", choose))
}
