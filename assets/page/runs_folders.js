// The runs folders that are followed. Paths are only ever set as text.
const NAMED_WHEN_FOLDED = 3

export function render({model, el}) {
  el.innerHTML = `<details><summary><b></b> <span class="faint"></span></summary><ul></ul>
    <form class="line">
      <label>Another runs folder, or a project that has one<input type="text" spellcheck="false"></label>
      <button>Add folder</button><div class="notice" role="status"></div>
    </form></details>`
  const [heading, named, list, form, input, notice] =
    ["b", "summary span", "ul", "form", "input", ".notice"].map((each) => el.querySelector(each))
  form.onsubmit = (event) => {
    event.preventDefault()
    model.send_msg({add: input.value})
  }

  const item = ({id, path, about, is_own}) => {
    const li = document.createElement("li")
    li.innerHTML = `<div><div></div><div class="faint"></div></div><button>Forget</button>`
    const [where, remark] = li.firstChild.children
    where.textContent = path
    remark.textContent = is_own ? `${about} · the page's own runs go here` : about
    Object.assign(li.lastChild, {hidden: is_own, ariaLabel: `Forget ${path}`})
    li.lastChild.onclick = ({detail}) => detail > 1 || model.send_msg({forget: id})
    return li
  }
  const draw = () => {
    const paths = model.folders.map(({path}) => path)
    heading.textContent = `Folders followed (${paths.length})`
    named.textContent = paths.slice(0, NAMED_WHEN_FOLDED).join(", ") + (paths.length > NAMED_WHEN_FOLDED ? ", …" : "")
    list.replaceChildren(...model.folders.map(item))
  }
  draw()
  model.on("folders", draw)
  model.on("answer", () => {
    notice.textContent = model.answer.text
    notice.classList.toggle("refused", !model.answer.is_done)
    if (model.answer.is_done) input.value = ""
  })
}
