// Pictures and clips, from files to the parts of a message.

const NOUNS = { image: "pictures", audio: "clips" };
// For files whose type the browser does not know, or calls a video.
const SUFFIXES = { image: /\.(heic|heif|avif)$/i, audio: /\.(flac|m4a|oga|ogg|opus|webm)$/i };

export function kindsOf(model) {
  return model.input_modalities.filter((kind) => kind in NOUNS);
}

export async function read(file, kinds) {
  const kind = kinds.find((kind) => file.type.startsWith(`${kind}/`) || SUFFIXES[kind].test(file.name));
  if (!kind) {
    const taken = kinds.map((kind) => NOUNS[kind]).join(" and ") || "text";
    throw new Error(`${file.name} cannot be attached: this model takes only ${taken}.`);
  }
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
  return { kind, file, url };
}

export function partOf({ kind, file, url }) {
  if (kind === "image") return { type: "image_url", image_url: { url } };
  return { type: "input_audio", input_audio: { data: url.split(",").pop(), format: file.name.split(".").pop() } };
}
