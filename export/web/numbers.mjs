// Small helpers for numbers.
export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
export const range = (first, count) => Array.from({ length: count }, (_, step) => first + step);
export const sum = (values) => values.reduce((total, value) => total + value, 0);
/** Rounds a half to the even side, as the reference does. */
export const roundToEven = (value) => (value % 1 === 0.5 ? 2 * Math.round(value / 2) : Math.round(value));
