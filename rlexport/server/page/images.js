// Showing an image observation, and making one from a picture.

import { element } from "./dom.js";
import { boundsOf, flat, isBounded, isFloat, reshape } from "./spaces.js";

const MOST_CHANNELS = 4;
const LEAST_SIDE = 8;

/** The leaf's height, width and channels, and where a number lies in it. Null if it is no image. */
export function layoutOf(leaf) {
  if (leaf.type !== "Box" || ![2, 3].includes(leaf.shape.length)) return null;
  const isFirst = leaf.shape[2] > MOST_CHANNELS;
  const [height, width, channels = 1] = isFirst ? [...leaf.shape.slice(1), leaf.shape[0]] : leaf.shape;
  if (channels > MOST_CHANNELS || Math.min(height, width) < LEAST_SIDE) return null;
  const at = (pixel, channel) => (isFirst ? channel * height * width + pixel : pixel * channels + channel);
  const [black, white] = isBounded(boundsOf(leaf, 0)) ? boundsOf(leaf, 0) : [0, isFloat(leaf) ? 1 : 255];
  return { height, width, channels, at, black, white };
}

/** Three channels are colours. Others, such as stacked frames, are drawn side by side. */
export function draw(canvas, { height, width, channels, at, black, white }, value) {
  const [numbers, frames] = [flat(value), channels === 3 ? 1 : channels];
  const picture = new ImageData(width * frames, height);
  for (let place = 0; place < picture.data.length / 4; place++) {
    const [row, column] = [Math.floor(place / picture.width), place % picture.width];
    const level = (channel) => ((numbers[at(row * width + (column % width), channel)] - black) / (white - black)) * 255;
    const shown = channels === 3 ? [0, 1, 2] : Array(3).fill(Math.floor(column / width));
    picture.data.set([...shown.map(level), 255], place * 4);
  }
  Object.assign(canvas, { width: picture.width, height }).getContext("2d").putImageData(picture, 0, 0);
}

/** The observation that a picture's file gives, and what was done to make it fit. */
export async function readPicture(file, leaf) {
  const { height, width, channels, at, black, white } = layoutOf(leaf);
  const picture = await createImageBitmap(file, { colorSpaceConversion: "none" });
  const context = element("canvas", { width, height }).getContext("2d");
  context.drawImage(picture, 0, 0, width, height);
  const { data } = context.getImageData(0, 0, width, height);
  const numbers = [];
  for (let pixel = 0; pixel < height * width; pixel++) {
    const [red, green, blue] = data.subarray(pixel * 4);
    const levels = channels === 3 ? [red, green, blue] : Array(channels).fill(0.299 * red + 0.587 * green + 0.114 * blue);
    levels.forEach((level, channel) => {
      const number = black + (level / 255) * (white - black);
      numbers[at(pixel, channel)] = isFloat(leaf) ? Number(number.toPrecision(7)) : Math.round(number);
    });
  }
  const changes = [
    (picture.width !== width || picture.height !== height) && `resized from ${picture.width} × ${picture.height}`,
    channels !== 3 && (channels > 1 ? `grey in each of the ${channels} channels` : "grey"),
    `from ${black} for black to ${white} for white`,
  ];
  return [reshape(numbers, leaf.shape), `The picture is ${changes.filter(Boolean).join(", ")}.`];
}
