// Checks a file before it is loaded, since the library's own errors do not say what is wrong with it.

const MAGIC = "LITERTLM";
const HEADER_END_AT = 24;
const HEADER_AT = 32;

/** Throws if the file is no .litertlm bundle, or if it ends before its last section does. */
export async function checkBundle(file) {
  if ((await file.slice(0, MAGIC.length).text()) !== MAGIC) {
    throw new Error(`${file.name} is not a .litertlm bundle. Make one with “edge convert”.`);
  }
  const requireBytes = (end) => {
    if (end > file.size) throw new Error(`${file.name} is cut short. Download or convert it again.`);
  };
  const read = async (begin, end) => {
    requireBytes(end);
    return new DataView(await file.slice(begin, end).arrayBuffer());
  };
  const preamble = await read(0, HEADER_AT);
  const header = await read(HEADER_AT, Number(preamble.getBigUint64(HEADER_END_AT, true)));
  let ends;
  try {
    ends = sectionEnds(header);
  } catch {
    throw new Error(`${file.name} has a damaged header. Download or convert it again.`);
  }
  ends.forEach(requireBytes);
}

/** The header is a FlatBuffer. This reads `section_metadata.objects[].end_offset` from it. */
function sectionEnds(header) {
  const follow = (at) => at + header.getUint32(at, true);
  const field = (table, index) => {
    const layout = table - header.getInt32(table, true);
    return table + header.getUint16(layout + 4 + 2 * index, true);
  };
  const sectionMetadata = follow(field(follow(0), 1));
  const objects = follow(field(sectionMetadata, 0));
  return Array.from({ length: header.getUint32(objects, true) }, (_, index) => {
    const section = follow(objects + 4 + 4 * index);
    return Number(header.getBigUint64(field(section, 2), true));
  });
}
