import { useLayoutEffect, useState } from 'preact/hooks';

/** A value that lives outside the views, so that commands and other views can read and change it. */
export class Store<T> {
  private readonly listeners = new Set<() => void>();

  constructor(public value: T) {}

  set(value: T): void {
    this.value = value;
    this.listeners.forEach(listener => listener());
  }

  update(changes: Partial<T>): void {
    this.set({ ...this.value, ...changes });
  }

  /** Returns the function that unsubscribes. */
  subscribe(listener: () => void): () => void {
    this.listeners.add(listener);
    return () => void this.listeners.delete(listener);
  }
}

export function useStore<T>(store: Store<T>): T {
  const [, redraw] = useState({});
  useLayoutEffect(() => store.subscribe(() => redraw({})), [store]);
  return store.value;
}
