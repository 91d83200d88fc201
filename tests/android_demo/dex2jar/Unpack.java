import com.googlecode.d2j.dex.Dex2jar;
import java.io.IOException;
import java.net.URL;
import java.net.URLClassLoader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.stream.Stream;
import org.objectweb.asm.ClassReader;
import org.objectweb.asm.ClassWriter;
import org.objectweb.asm.tree.ClassNode;
import org.objectweb.asm.tree.MethodInsnNode;

/** Writes an APK's classes to a folder. A JVM must be told which calls go to an interface, and a dex doesn't say. */
public class Unpack {
    public static void main(String[] arguments) throws IOException {
        Path folder = Files.createDirectory(Path.of(arguments[1]));
        Dex2jar.from(arguments[0]).dontSanitizeNames(true).to(folder);
        try (var loader = new URLClassLoader(new URL[] {folder.toUri().toURL()});
                Stream<Path> files = Files.walk(folder)) {
            for (Path file : files.filter(Files::isRegularFile).toList()) {
                Files.write(file, marked(Files.readAllBytes(file), loader));
            }
        }
    }

    private static byte[] marked(byte[] content, ClassLoader loader) throws IOException {
        ClassNode type = new ClassNode();
        new ClassReader(content).accept(type, 0);
        for (var method : type.methods) {
            for (var instruction : method.instructions) {
                if (instruction instanceof MethodInsnNode call) {
                    call.itf |= isInterface(call.owner, loader);
                }
            }
        }
        ClassWriter writer = new ClassWriter(0);
        type.accept(writer);
        return writer.toByteArray();
    }

    private static boolean isInterface(String name, ClassLoader loader) throws IOException {
        try (var found = loader.getResourceAsStream(name + ".class")) {
            return found != null && java.lang.reflect.Modifier.isInterface(new ClassReader(found).getAccess());
        }
    }
}
