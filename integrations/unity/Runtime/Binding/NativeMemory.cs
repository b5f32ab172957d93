using System;
using System.Collections.Generic;
using System.Runtime.InteropServices;
using System.Text;

namespace Rushlight
{
    // Unmanaged copies, which the garbage collector does not move. They live until Dispose.
    sealed class NativeMemory : IDisposable
    {
        readonly List<IntPtr> blocks = new List<IntPtr>();

        IntPtr Allocate(int size)
        {
            IntPtr block = Marshal.AllocHGlobal(size);
            blocks.Add(block);
            return block;
        }

        public IntPtr Struct<T>(T value)
        {
            IntPtr block = Allocate(Marshal.SizeOf<T>());
            Marshal.StructureToPtr(value, block, false);
            return block;
        }

        // The items one after another.
        public IntPtr Array<T>(IList<T> items)
        {
            int size = Marshal.SizeOf<T>();
            IntPtr block = Allocate(size * items.Count);
            for (int index = 0; index < items.Count; index++)
            {
                Marshal.StructureToPtr(items[index], block + size * index, false);
            }
            return block;
        }

        public IntPtr Utf8(string text)
        {
            return text == null ? IntPtr.Zero : Bytes(Encoding.UTF8.GetBytes(text + "\0"));
        }

        public IntPtr Bytes(byte[] bytes)
        {
            IntPtr block = Allocate(bytes.Length);
            Marshal.Copy(bytes, 0, block, bytes.Length);
            return block;
        }

        public void Dispose()
        {
            blocks.ForEach(Marshal.FreeHGlobal);
            blocks.Clear();
        }
    }
}
