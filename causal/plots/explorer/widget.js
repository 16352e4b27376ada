export default {
  render({ model, el }) {
    const waiting = new Map();
    const answered = (answer) => {
      waiting.get(answer.id)?.(answer);
      waiting.delete(answer.id);
    };
    const rerun = (view, off) =>
      new Promise((resolve) => {
        const id = Math.random(); // A widget can be on screen twice.
        waiting.set(id, resolve);
        model.send({ id, view, off });
      });
    model.on("msg:custom", answered);
    const host = add(el, "div", { style: "height:780px;width:100%" });
    // The notebook would take what is typed here for its own shortcuts.
    host.dataset.lmSuppressShortcuts = "true";
    host.addEventListener("keydown", (event) => event.stopPropagation());
    mount(host, JSON.parse(model.get("data")), rerun);
    return () => model.off("msg:custom", answered);
  },
};
