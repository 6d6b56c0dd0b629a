// The first screen's ways in. The server opens the view; this puts the focus on its first control.
const PATIENCE_MILLISECONDS = 20000
const STYLE = `
  .ways { display: flex; flex-wrap: wrap; gap: 6px; align-items: center; font-size: 13px; }
  button { padding: 5px 10px; border: 1px solid #8a939b; border-radius: 16px; font: inherit; font-weight: 500;
           color: inherit; background: #1f83c622; cursor: pointer; white-space: nowrap; }
  button:hover { background: #1f83c644; }
  span { opacity: 0.8; }`

function* everyElement(root) {
  for (const element of root.querySelectorAll("*")) {
    yield element
    if (element.shadowRoot) yield* everyElement(element.shadowRoot)
  }
}

function focusOnceShown(words) {
  const until = Date.now() + PATIENCE_MILLISECONDS
  const timer = setInterval(() => {
    const label = (each) => each.textContent.replace(/^[a-z_]+/, "")  // An icon's name may come first.
    const isIt = (each) => each.matches("label") && label(each).startsWith(words) && each.checkVisibility()
    const found = [...everyElement(document)].find(isIt)
    found?.focus()  // A label hands it to its field.
    if (found || Date.now() > until) clearInterval(timer)
  }, 200)
  // Whoever has gone on to something else keeps the focus there.
  document.addEventListener("pointerdown", () => clearInterval(timer), {once: true})
}

export function render({model, el}) {
  el.innerHTML = `<style>${STYLE}</style><div class="ways" role="group" aria-label="Check your own work"></div>`
  const words = (textContent) => Object.assign(document.createElement("span"), {textContent})
  const buttons = model.ways.map(([textContent, title, control]) => {
    const onclick = () => { model.send_msg(textContent); focusOnceShown(control) }
    return Object.assign(document.createElement("button"), {textContent, title, onclick})
  })
  el.querySelector(".ways").append(words("Check"), ...buttons, words(model.remark))
}
