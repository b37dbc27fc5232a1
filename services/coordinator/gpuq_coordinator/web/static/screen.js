// Shows a job's output as a terminal would have left it. xterm.js does the emulation, without drawing.
// Rows that have scrolled off the emulator's screen are final, and move into the page.

import { h, update } from "./dom.js";
import { printable } from "./format.js";
import { Terminal } from "./vendor/xterm/xterm-headless.js";

const KEPT_LINES = 2000;
// While the reader has scrolled up, this many are kept, so that what they read stays.
const MOST_LINES = 20_000;
const LONGEST_LINE = 10_000;
const MOST_COLUMNS = 2000;
const [CR, LF] = [13, 10];
const SIZE = { cols: 250, rows: 60, scrollback: 2 * KEPT_LINES };

export class Screen {
  constructor(element) {
    this.element = element;
    this.clear();
  }

  clear() {
    this.start();
    this.waiting = [];
    this.cut = h("div", { class: "mark", hidden: true }, "Earlier lines are left out here. The download has them all.");
    [this.final, this.live] = [h("div"), h("div")];
    this.element.replaceChildren(this.cut, this.final, this.live);
  }

  close() {
    clearTimeout(this.timer);
    this.terminal.dispose();
  }

  noteCut() {
    this.cut.hidden = false;
  }

  async write(bytes) {
    this.makeRoomForBars(bytes);
    await new Promise((done) => this.terminal.write(bytes, done));
    this.drawSoon();
  }

  // A carriage return goes back only to the start of a row, so a bar that is wrapped would pile up.
  makeRoomForBars(bytes) {
    let widest = 0;
    for (const byte of bytes) {
      if (byte === CR || this.isRedrawing) widest = Math.max(widest, this.width);
      if (byte === CR || byte === LF) [this.width, this.isRedrawing] = [0, byte === CR];
      else if (byte >> 6 !== 2) this.width++;
    }
    const columns = Math.min(widest + 2, MOST_COLUMNS);
    if (columns > this.terminal.cols) this.terminal.resize(Math.min(columns + 100, MOST_COLUMNS), SIZE.rows);
  }

  // A log is a record, so what a job clears from its screen stays in it.
  keepScreen([mode]) {
    const { cursorX, cursorY } = this.terminal.buffer.active;
    if (mode === 2 || (!mode && !cursorX && !cursorY)) {
      this.takeScrolledRows();
      this.waiting.push(...this.liveLines());
      this.begun = "";
    }
    return mode === 3;
  }

  // Each attempt gets a new terminal, since the last one may have died in the middle of a code.
  mark(text) {
    this.takeScrolledRows();
    this.waiting.push(...this.liveLines(), { mark: text });
    this.start();
    this.drawSoon();
  }

  start() {
    this.terminal?.dispose();
    this.terminal = new Terminal({ ...SIZE, convertEol: true, allowProposedApi: true, logLevel: "off" });
    this.terminal.parser.registerCsiHandler({ final: "J" }, (parameters) => this.keepScreen(parameters));
    [this.width, this.isRedrawing] = [0, false];
    // The start of a wrapped line whose end is still on the screen.
    this.begun = "";
  }

  // It draws a few times a second at most, however fast the job writes.
  drawSoon() {
    this.timer ??= setTimeout(() => this.draw(), this.pause ?? 0);
  }

  takeScrolledRows() {
    const { baseY } = this.terminal.buffer.active;
    if (!baseY) return;
    if (baseY >= SIZE.scrollback) {
      this.waiting.push({ mark: "Some lines came too fast to show. The download has them all." });
      this.begun = "";
    }
    const lines = this.lines(baseY);
    this.begun = lines.pop();
    this.waiting.push(...lines);
    this.terminal.options.scrollback = 0;
    this.terminal.options.scrollback = SIZE.scrollback;
  }

  // The first rows as lines. The last is the start of a line that goes on below them, or else empty.
  lines(count) {
    const [buffer, lines] = [this.terminal.buffer.active, [this.begun]];
    for (let y = 0; y < count; y++) {
      const goesOn = buffer.getLine(y + 1)?.isWrapped;
      const text = lines.pop() + buffer.getLine(y).translateToString(!goesOn);
      lines.push(text.length > LONGEST_LINE ? `…${text.slice(-LONGEST_LINE)}` : text);
      if (!goesOn) lines.push("");
    }
    return lines;
  }

  liveLines() {
    const lines = this.lines(SIZE.rows);
    return lines.slice(0, lines.findLastIndex((line) => line.trim()) + 1);
  }

  draw() {
    const [{ element, final, live }, began] = [this, performance.now()];
    const atEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 30;
    const row = (line) => (line.mark ? h("div", { class: "mark line" }, printable(line.mark)) : h("div", { class: "line" }, printable(line.trimEnd()), "\n"));
    this.takeScrolledRows();
    const [most, onScreen] = [atEnd ? KEPT_LINES : MOST_LINES, this.liveLines()];
    const extra = final.childElementCount + this.waiting.length + onScreen.length - most;
    final.append(...this.waiting.splice(0).slice(-most).map(row));
    update(live, onScreen.map(row));
    if (extra > 0) this.noteCut();
    for (let count = final.childElementCount + onScreen.length - most; count > 0; count--) final.firstChild.remove();
    if (atEnd) element.scrollTop = element.scrollHeight;
    [this.timer, this.pause] = [null, Math.max(100, 5 * (performance.now() - began))];
  }
}
