// The buttons of a lesson or a mystery. After a press they rest until the server has answered, and
// a moment longer, so that the second half of a double click does not act on the next screen.
const REST_MILLISECONDS = 450
const LONGEST_WAIT_MILLISECONDS = 5000
const SAME_PLACE_PIXELS = 24
const STYLE = `
  .row { display: flex; flex-wrap: wrap; gap: 8px; }
  button { min-height: 36px; padding: 4px 12px; border: 1px solid; border-radius: 4px; cursor: pointer;
           font: 500 13px Roboto, sans-serif; color: var(--mui-palette-primary-main); touch-action: manipulation;
           background: color-mix(in srgb, currentColor 9%, transparent); }
  [name=onward] { flex: 1 0 auto; border: 0; color: var(--mui-palette-primary-contrastText);
                  background: var(--mui-palette-primary-main); }
  button:focus-visible { outline: 2px solid var(--mui-palette-primary-main); outline-offset: 2px; }
  button:disabled { border-color: transparent; cursor: default; color: var(--mui-palette-action-disabled);
                    background: var(--mui-palette-action-disabledBackground); }`

export function render({model, el}) {
  el.innerHTML = `<style>${STYLE}</style>
    <div class="row"><button name="back"></button><button name="onward"></button><button name="anew"></button></div>`
  const buttons = [...el.querySelectorAll("button")]
  let turn = model.offer.turn
  let timer = null
  let press = null

  const rest = (milliseconds) => {
    const mark = (resting) => buttons.forEach((button) => { button.ariaDisabled = resting })
    mark("true")
    clearTimeout(timer)
    timer = setTimeout(() => mark(null), milliseconds)
  }
  const draw = () => {
    for (const button of buttons) {
      const [label, enabled] = model.offer.buttons[button.name] ?? ["", false]
      Object.assign(button, {textContent: label, disabled: !enabled, hidden: !label})
    }
    if (turn != model.offer.turn) rest(REST_MILLISECONDS)
    turn = model.offer.turn
  }
  for (const button of buttons) {
    button.onkeydown = (event) => { if (event.repeat && event.key == "Enter") event.preventDefault() }
    button.onclick = (event) => {
      if (button.ariaDisabled) return
      press = event
      rest(LONGEST_WAIT_MILLISECONDS)
      model.send_msg({turn, pressed: button.name})
    }
  }
  // The next screen may have put anything under the pointer, such as one of its answers.
  const guard = (event) => {
    const distance = press ? Math.hypot(event.clientX - press.clientX, event.clientY - press.clientY) : Infinity
    if (distance < SAME_PLACE_PIXELS && (buttons[0].ariaDisabled || event.detail > 1)) {
      event.preventDefault()
      event.stopPropagation()
    }
  }
  const GUARDED = ["mousedown", "click"]
  GUARDED.forEach((kind) => addEventListener(kind, guard, true))
  model.on("remove", () => GUARDED.forEach((kind) => removeEventListener(kind, guard, true)))
  model.on("offer", draw)
  draw()
}
