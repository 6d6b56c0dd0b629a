// Runs at each heartbeat from the server. Without one, the page says that it has lost the server,
// hides every status and verdict (see text.css), and takes no input that nobody would act on.
const SILENT_SECONDS = 20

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
      "Nothing here is live. Reload once the server is back; the page's address keeps its settings.",
    )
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
