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

        // Unity's inspector turns a null string into an empty one.
        public IntPtr Utf8OrNull(string text)
        {
            return string.IsNullOrEmpty(text) ? IntPtr.Zero : Utf8(text);
        }

        public IntPtr Bytes(byte[] bytes)
        {
            IntPtr block = Allocate(bytes.Length);
            Marshal.Copy(bytes, 0, block, bytes.Length);
            return block;
        }

        public static string ReadUtf8(IntPtr address)
        {
            int length = 0;
            while (Marshal.ReadByte(address, length) != 0)
            {
                length++;
            }
            return Encoding.UTF8.GetString(ReadBytes(address, length));
        }

        // An item of an array of strings.
        public static string ReadUtf8(IntPtr array, int index)
        {
            return ReadUtf8(Marshal.ReadIntPtr(array, index * IntPtr.Size));
        }

        public static byte[] ReadBytes(IntPtr address, int length)
        {
            var bytes = new byte[length];
            Marshal.Copy(address, bytes, 0, length);
            return bytes;
        }

        public void Dispose()
        {
            blocks.ForEach(Marshal.FreeHGlobal);
            blocks.Clear();
        }
    }
}
