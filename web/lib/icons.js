// Line drawings on a grid of 24, as SVG paths.

export const icons = {
  chat: "M4 5h16v11H10l-4 4v-4H4z",
  models: "M12 3l8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9",
  jobs: "M3 12h4l3-7 4 14 3-7h4",
  memory: "M12 6c-2-2-6-2-9-1v13c3-1 7-1 9 1 2-2 6-2 9-1V5c-3-1-7-1-9 1v13",
  decisions: "M4 6h16M4 12h10M4 18h5",
  menu: "M4 7h16M4 12h16M4 17h16",
  theme: "M12 4a8 8 0 100 16 8 8 0 000-16v16M12 9l4-2M12 13l7-3.5M12 17l8-4",
  plus: "M12 5v14M5 12h14",
  close: "M6 6l12 12M18 6L6 18",
  check: "M5 13l4 4L19 7",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  edit: "M4 20l1-4L16 5l3 3L8 19zM14 7l3 3",
  again: "M20 12a8 8 0 11-3-6.2M18 2v4h-4",
  send: "M12 19V5M6 11l6-6 6 6",
  stop: "M7 7h10v10H7z",
  attach: "M19 11l-7 7a4.2 4.2 0 01-6-6l7.5-7.5a2.8 2.8 0 014 4L10 16a1.4 1.4 0 01-2-2l6.5-6.5",
  previous: "M14 7l-5 5 5 5",
  next: "M10 7l5 5-5 5",
  upload: "M12 15V4M7 9l5-5 5 5M5 20h14",
  settings: "M4 8h9M17 8h3M15 5v6M4 16h3M11 16h9M9 13v6",
  download: "M12 4v11M7 10l5 5 5-5M5 20h14",
  trash: "M5 7h14M10 4h4M7 7l1 13h8l1-13",
};

/** @typedef {keyof typeof icons} IconName */
