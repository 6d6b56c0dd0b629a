// Runs at each heartbeat from the server. Without one, the page says that it has lost the server,
// hides every status and verdict (see text.css), and takes no input that nobody would act on.
const SILENT_SECONDS = 20
const RETRY_SECONDS = 2
const PATIENCE_SECONDS = 3600

// Reloads the page once its server answers again, while `wanted` says so. It asks for a static
// file, which costs the server no page.
function reloadOnReturn(wanted) {
  const file = document.querySelector("script[src*='bokeh.min.js']").src
  let tries = PATIENCE_SECONDS / RETRY_SECONDS
  addEventListener("beforeunload", () => { tries = 0 })
  const attempt = async () => {
    const options = {method: "HEAD", cache: "no-store", credentials: "omit"}
    const reply = await fetch(file, options).catch(() => null)
    if (tries-- <= 0 || !wanted()) return
    if (reply?.ok) location.reload()
    else setTimeout(attempt, RETRY_SECONDS * 1000)
  }
  setTimeout(attempt, RETRY_SECONDS * 1000)
}

function watchConnection() {
  const banner = document.createElement("dialog")
  banner.tabIndex = -1
  banner.setAttribute("role", "alertdialog")
  banner.setAttribute("aria-label", "No connection")
  banner.style.cssText = `max-width: 34em; padding: 16px 20px; border: 0; border-radius: 4px;
    border-left: 5px solid #e69f00; color: #222; background: white; font: 15px/1.4 sans-serif`
  banner.innerHTML = `<style>dialog::backdrop { background: #8a939b55; backdrop-filter: grayscale(1) }</style>
    <b></b><p></p><button>Reload</button> <button>Look at the page</button>`
  const [reload, dismiss] = banner.querySelectorAll("button")
  reload.onclick = () => location.reload()
  document.body.append(banner)

  let silence = 0
  let closed = false
  const show = (headline, detail) => {
    banner.querySelector("b").textContent = headline
    banner.querySelector("p").textContent = detail
    document.documentElement.style.setProperty("--while-connected", "none")
    banner.close()
    dismiss.hidden = false
    Object.assign(banner.style, {position: "", inset: "", zIndex: ""})
    banner.showModal()
    banner.focus()  // Not its first button, which somebody who is typing would press.
  }
  // The banner stays, in a corner, so that text can be copied from the editor before a reload.
  dismiss.onclick = banner.oncancel = (event) => {
    event.preventDefault()
    banner.close()
    dismiss.hidden = true
    if (closed) banner.querySelector("p").textContent = "Nothing here is live. Reload once the server is back."
    Object.assign(banner.style, {position: "fixed", inset: "auto 16px 16px auto", zIndex: 9999})
    banner.show()
  }

  // Ticks are counted, not seconds: a sleeping or busy browser has not missed the server.
  setInterval(() => {
    if (++silence == SILENT_SECONDS && !closed) {
      show("The server is not answering.", "This page goes on by itself once it does.")
    }
  }, 1000)
  cb_obj.document.on_event("connection_lost", () => {
    closed = true
    show(
      "This page has lost its server.",
      "Nothing here is live. It comes back by itself, with its settings and its training run.",
    )
    reloadOnReturn(() => !dismiss.hidden)
  })
  return () => {
    silence = 0
    if (banner.open && !closed) {
      banner.close()
      document.documentElement.style.removeProperty("--while-connected")
    }
  }
}

window.workbenchHeartbeat ??= watchConnection()
window.workbenchHeartbeat()
