// Plays one recorded episode in real time. A newer one takes over after a short look at this one.
const STEPS_PER_SECOND = 50
const LEAST_STEPS_SHOWN = 75
const REST_STEPS = 25
const PIXELS_PER_METRE = 55

export function render({model, el}) {
  el.innerHTML = `
    <svg viewBox="-150 -90 300 125" width="100%" height="140" role="img"
         aria-label="One CartPole episode">
      <path d="M-132 -6V10H132V-6" fill="none" stroke="#8a939b" stroke-width="1.5"/>
      <g class="cart">
        <rect x="-17" y="-8" width="34" height="16" rx="3" fill="#1f83c6"/>
        <line class="pole" y2="-75" stroke="#e69f00" stroke-width="6" stroke-linecap="round"/>
      </g>
    </svg>
    <div class="caption" style="font-size: 12.5px; text-align: center"></div>`
  const [cart, pole, caption] = [".cart", ".pole", ".caption"].map((s) => el.querySelector(s))
  let episode = model.episode
  let tick = 0

  function draw() {
    const length = episode.frames?.length ?? 0
    const over = tick >= length + REST_STEPS
    if (over || (episode !== model.episode && (tick >= LEAST_STEPS_SHOWN || !length))) {
      episode = model.episode
      tick = 0
    }
    if (!episode.frames?.length) {
      caption.textContent = "An episode plays here once a run has started."
      return
    }
    const at = Math.min(tick++, episode.frames.length - 1)
    const [position, angle] = episode.frames[at]
    cart.setAttribute("transform", `translate(${position * PIXELS_PER_METRE} 0)`)
    pole.setAttribute("transform", `rotate(${angle * 180 / Math.PI})`)
    caption.textContent = `${episode.title}: step ${at + 1} of ${episode.frames.length}`
  }

  const timer = setInterval(draw, 1000 / STEPS_PER_SECOND)
  model.on("remove", () => clearInterval(timer))
}
