// Panel's own copy of Ace, fetched only once an editor is shown.
const REPORT_MILLISECONDS = 200
const STYLE = `
  .code { height: 250px; border: 1px solid #8a939b66; border-radius: 4px; }
  .bar { display: flex; gap: 12px; align-items: center; padding-top: 4px; font-size: 12.5px; }
  button { font: inherit; font-weight: 500; padding: 5px 16px; border: 0; border-radius: 4px;
           color: white; background: #14639b; cursor: pointer; }
  .faulty { position: absolute; background: #d55e0040; }`

function loadAce(url) {
  window.workbenchAce ??= new Promise((onload, onerror) => {
    document.head.append(Object.assign(document.createElement("script"), {src: url, onload, onerror}))
  })
  return window.workbenchAce
}

function isDark(el) {
  const [red] = getComputedStyle(el).color.match(/\d+/g)
  return red > 128
}

export function render({model, el}) {
  el.innerHTML = `<style>${STYLE}</style><div class="code"></div>
    <div class="bar"><button disabled>Compile and run</button><span>Ctrl+Enter compiles. Esc and then Tab leaves the editor.</span></div>`
  const [box, button] = [".code", "button"].map((s) => el.querySelector(s))

  loadAce(model.ace_url).then(() => {
    const editor = ace.edit(box, {
      value: model.text, mode: "ace/mode/c_cpp", fontSize: 12.5, showPrintMargin: false,
      useWorker: false, textInputAriaLabel: "CUDA source", enableKeyboardAccessibility: true,
    })
    editor.renderer.attachToShadowRoot()

    // The server hears of each edit, so that no verdict stands beside text that it has not seen.
    let compiled = editor.getValue()
    let pending = null
    const report = () => {
      clearTimeout(pending)
      pending = null
      const text = editor.getValue()
      model.send_msg({typed: text == compiled ? null : text})
    }
    editor.on("change", () => { pending ??= setTimeout(report, REPORT_MILLISECONDS) })
    editor.on("blur", () => pending && report())
    report()

    const compile = () => model.send_msg(compiled = editor.getValue())
    editor.commands.addCommand({name: "compile", bindKey: "Ctrl-Enter|Cmd-Enter", exec: compile})
    Object.assign(button, {onclick: compile, disabled: false})

    let markers = []
    const mark = () => {
      const {session} = editor
      markers.forEach((marker) => session.removeMarker(marker))
      markers = model.marks.map(({row}) => session.addMarker(new ace.Range(row, 0, row, 1), "faulty", "fullLine"))
      session.setAnnotations(model.marks)
      if (model.marks.length) editor.scrollToLine(model.marks[0].row, true)
    }
    mark()
    model.on("marks", mark)
    model.on("text", () => {
      if (model.text == compiled) return  // What was typed since then stays.
      if (model.text != editor.getValue()) editor.setValue(model.text, -1)
      compiled = editor.getValue()
    })

    const follow = () => {
      if (!el.isConnected) return
      editor.setTheme(isDark(el) ? "ace/theme/tomorrow_night" : "ace/theme/chrome")
      editor.resize()
    }
    follow()
    const timer = setInterval(follow, 500)
    model.on("remove", () => { clearInterval(timer); clearTimeout(pending); editor.destroy() })
  })
}
