// Panel's own copy of Ace, fetched only once an editor is shown.
const REPORT_MILLISECONDS = 200
const STYLE = `
  .code { height: 250px; border: 1px solid #8a939b66; border-radius: 4px; }
  .bar { display: flex; flex-wrap: wrap; gap: 6px; align-items: center; padding-top: 4px; font-size: 12.5px; }
  .bar span { opacity: 0.8; }
  button { font: inherit; font-weight: 500; padding: 5px 12px; border: 1px solid #8a939b; border-radius: 4px;
           color: inherit; background: none; cursor: pointer; }
  button[name=compile] { color: white; background: #14639b; border-color: #14639b; }
  .faulty { position: absolute; background: #d55e0040; }`
const BUTTONS = {
  compile: "Compile and run", download: "Download", save: "Save as a file…",
  example: "Start from the example", earlier: "Bring back my earlier text",
}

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

// In the form that store.js reads.
function keep(key, text) {
  try {
    localStorage.setItem(`workbench:${key}`, JSON.stringify(text))
  } catch {
    // The server hears from store.js that the storage is full or blocked, and says so.
  }
}

function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], {type: "text/plain"}))
  Object.assign(document.createElement("a"), {href, download: name}).click()
  setTimeout(() => URL.revokeObjectURL(href), 60_000)
}

export function render({model, el}) {
  const bar = Object.entries(BUTTONS).map(([name, label]) => `<button name="${name}" disabled>${label}</button>`)
  el.innerHTML = `<style>${STYLE}</style><div class="code"></div>
    <div class="bar">${bar.join("")}<span>Ctrl+Enter compiles. Esc and then Tab leaves the editor.</span></div>`
  const offerEarlier = () => { el.querySelector("[name=earlier]").hidden = !model.has_earlier }
  offerEarlier()
  model.on("has_earlier", offerEarlier)

  loadAce(model.ace_url).then(() => {
    const editor = ace.edit(el.querySelector(".code"), {
      value: model.text, mode: `ace/mode/${model.ace_mode}`, fontSize: 12.5, showPrintMargin: false,
      useWorker: false, textInputAriaLabel: model.label, enableKeyboardAccessibility: true,
    })
    editor.renderer.attachToShadowRoot()

    // The server hears of each edit, so that no verdict stands beside text that it has not seen.
    let {revision} = model
    let pending = null
    let following = false
    const report = (action = "") => {
      clearTimeout(pending)
      pending = null
      model.send_msg({text: editor.getValue(), revision, action})
    }
    editor.on("change", () => {
      if (following) return
      keep(model.store_key, editor.getValue())
      pending ??= setTimeout(report, REPORT_MILLISECONDS)
    })
    editor.on("blur", () => pending && report())

    // The server's text counts only if it has been changed elsewhere: an echo would undo later keys.
    const followText = () => {
      if (model.revision == revision) return
      revision = model.revision
      following = true
      if (model.text != editor.getValue()) editor.setValue(model.text, -1)
      following = false
      keep(model.store_key, model.text)
    }
    model.on("revision", followText)

    editor.commands.addCommand({name: "compile", bindKey: "Ctrl-Enter|Cmd-Enter", exec: () => report("compile")})
    for (const button of el.querySelectorAll("button")) {
      const onclick = () => button.name == "download" ? download(model.file_name, editor.getValue()) : report(button.name)
      Object.assign(button, {onclick, disabled: false})
    }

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
