// What the chat offers while the server has no model: DiffusionGemma's repositories, by the memory that they suit.
import { call } from "../lib/api.js";
import { button, h } from "../lib/dom.js";

/** The README has the same list. */
const STARTERS = [
  { repo: "mlx-community/diffusiongemma-26B-A4B-it-4bit", weights: "4 bits", suits: "24 GB GPU, or 32 GB of RAM" },
  { repo: "nvidia/diffusiongemma-26B-A4B-it-NVFP4", weights: "NVFP4", suits: "32 GB GPU" },
  { repo: "RedHatAI/diffusiongemma-26B-A4B-it-FP8-dynamic", weights: "FP8", suits: "48 GB GPU" },
  { repo: "google/diffusiongemma-26B-A4B-it", weights: "bf16", suits: "80 GB GPU" },
  { repo: "Qwen/Qwen3-0.6B", weights: "small, and no diffusion model", suits: "Any machine" },
];

/** The Models view shows the download, and then offers to serve the model. @param {string} repo */
async function download(repo) {
  await call("/api/hub/download", { body: { repo } });
  location.hash = "#/models";
}

export function starters() {
  const rows = STARTERS.map(({ repo, weights, suits }) =>
    h(
      "li",
      {},
      h("span", {}, h("strong", {}, suits), h("small", {}, `${repo} (${weights})`)),
      button("Download", () => download(repo)),
    )
  );
  return [
    h("ul", { class: "starters" }, rows),
    h("p", {}, "Or in a terminal: ", h("code", {}, `gesso chat ${STARTERS[0].repo}`)),
  ];
}
