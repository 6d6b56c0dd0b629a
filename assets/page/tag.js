// Plays one recorded game of Tag. Places are in thousandths; a kind is 0 caught, 1 runner, 2 tagger.
const SIDE = 150
const MARGIN = 7
const REST_STEPS = 12
const LEAST_STEPS_SHOWN = 60
const COLOURS = ["#8a939b", "#1f83c6", "#d55e00"]

export function render({model, el}) {
  el.innerHTML = `
    <div style="display: flex; gap: 8px; align-items: center; font-size: 12.5px">
      <canvas width="${2 * SIDE}" height="${2 * SIDE}" role="img" aria-label="One game of Tag"
              style="width: ${SIDE}px; height: ${SIDE}px; border: 1px solid #8a939b"></canvas>
      <div>
        <div><span style="color: ${COLOURS[2]}">■</span> tagger</div>
        <div><span style="color: ${COLOURS[1]}">●</span> runner</div>
        <div><span style="color: ${COLOURS[0]}">·</span> caught</div>
        <div class="caption" style="margin-top: 6px; height: 5.5em"></div>
      </div>
    </div>`
  const pen = el.querySelector("canvas").getContext("2d")
  const caption = el.querySelector(".caption")
  const place = (thousandths) => MARGIN + thousandths * (SIDE - 2 * MARGIN) / 1000
  pen.scale(2, 2)
  let episode = model.episode
  let tick = 0
  let timer = null

  function draw() {
    const length = episode.frames?.length ?? 0
    const over = tick >= length + REST_STEPS
    if (over || (episode !== model.episode && (tick >= LEAST_STEPS_SHOWN || !length))) {
      episode = model.episode
      tick = 0
    }
    const frames = episode.frames ?? []
    timer = setTimeout(draw, frames.length > 100 ? 40 : 90)
    pen.clearRect(0, 0, SIDE, SIDE)
    if (!frames.length) {
      caption.textContent = "A game plays here once a run has started."
      return
    }
    const at = Math.min(tick++, frames.length - 1)
    const [xs, ys, kinds] = frames[at]
    const radius = kinds.length > 20 ? 2 : 4
    for (const kind of [0, 2, 1]) {
      pen.fillStyle = COLOURS[kind]
      kinds.forEach((own, agent) => {
        if (own !== kind) return
        const [x, y, half] = [place(xs[agent]), place(1000 - ys[agent]), radius + 1]
        pen.beginPath()
        if (kind === 2) pen.rect(x - half, y - half, 2 * half, 2 * half)
        else pen.arc(x, y, kind ? radius : 1, 0, 2 * Math.PI)
        pen.fill()
      })
    }
    caption.textContent = `${episode.title}: step ${at + 1} of ${frames.length}`
  }

  draw()
  model.on("remove", () => clearTimeout(timer))
}
