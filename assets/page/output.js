// What a command has printed. It follows the end, unless the reader has scrolled up.
const STYLE = `
  h2 { margin: 8px 0 4px; font-size: 15px; }
  pre { max-height: 230px; margin: 0; padding: 6px 8px; overflow: auto; border-radius: 4px;
        font: 11.5px/1.4 monospace; white-space: pre-wrap; overflow-wrap: anywhere; background: #8a939b22; }`

export function render({model, el}) {
  el.innerHTML = `<style>${STYLE}</style><h2>Output</h2>
    <pre class="output" tabindex="0" role="region" aria-label="Output"></pre>`
  const box = el.querySelector("pre")
  const words = box.appendChild(new Text())
  let follows = true
  const follow = () => { if (follows) box.scrollTop = box.scrollHeight }
  box.onscroll = () => { follows = box.scrollHeight - box.scrollTop - box.clientHeight < 20 }
  const draw = () => {
    const kept = model.text.startsWith(words.data) ? words.length : 0  // So that a selection stays.
    words.replaceData(kept, words.length - kept, model.text.slice(kept))
    follow()
  }
  draw()
  model.on("text", draw)
  new ResizeObserver(follow).observe(box)
}
