package mobilize.chat.engine;

import java.io.IOException;
import java.io.RandomAccessFile;
import java.nio.channels.FileChannel.MapMode;
import java.util.BitSet;
import mobilize.chat.engine.BundleHeader.Section;

/** How large a bundle's weight cache will be, from its graphs. core/caches/weights_size.py has the same arithmetic. */
final class CacheSize {
    // Numbers from LiteRT's schema.
    private static final int FLOAT16 = 1;
    private static final int EMBEDDING_LOOKUP = 7;
    private static final int GATHER = 36;

    private CacheSize() {}

    /** Estimates the size, a little high. The CPU caches each multiplied matrix, with 16 bits widened to 32. */
    static long of(Model model, Backend backend) throws IOException {
        long weights = 0;
        try (RandomAccessFile file = new RandomAccessFile(model.file, "r")) {
            for (Section section : model.header.sections) {
                long size = section.end - section.begin;
                weights += section.kind == Section.GRAPH || section.kind == Section.WEIGHTS ? size : 0;
                if (section.kind == Section.GRAPH && backend == Backend.CPU) {
                    long tables = Math.min(size, Integer.MAX_VALUE); // Larger weights lie after the FlatBuffer.
                    weights += growth(new FlatBuffer(file.getChannel().map(MapMode.READ_ONLY, section.begin, tables)));
                }
            }
        }
        return backend == Backend.CPU ? (long) (weights * 1.01) + 100_000 : (long) (weights * 1.05) + 16_000_000;
    }

    /** The bytes by which the cache exceeds the graph: 16-bit tensors double, and lookup tables are left out. */
    private static long growth(FlatBuffer graph) {
        BitSet multiplied = new BitSet();
        BitSet widened = new BitSet();
        BitSet lookedUp = new BitSet();
        try {
            int codes = graph.child(graph.root(), 1);
            int subgraphs = graph.child(graph.root(), 2);
            int buffers = graph.child(graph.root(), 4);
            for (int i = 0; i < graph.length(subgraphs); i++) {
                int tensors = graph.child(graph.tableAt(subgraphs, i), 0);
                int operators = graph.child(graph.tableAt(subgraphs, i), 3);
                for (int j = 0; j < graph.length(operators); j++) {
                    int operator = graph.tableAt(operators, j);
                    int code = graph.tableAt(codes, graph.getInt(operator, 0));
                    // An operator's number is in one of two fields, depending on the age of the file.
                    int number = Math.max(graph.getByte(code, 0), graph.getInt(code, 3));
                    boolean looksUp = number == EMBEDDING_LOOKUP || number == GATHER;
                    int inputs = graph.child(operator, 1);
                    for (int k = 0; k < graph.length(inputs); k++) {
                        if (graph.intAt(inputs, k) >= 0) {
                            int tensor = graph.tableAt(tensors, graph.intAt(inputs, k));
                            int buffer = Math.min(graph.getInt(tensor, 2), graph.length(buffers));
                            (looksUp ? lookedUp : multiplied).set(buffer);
                            if (!looksUp && graph.getByte(tensor, 1) == FLOAT16) {
                                widened.set(buffer);
                            }
                        }
                    }
                }
            }
            lookedUp.andNot(multiplied);
            return bytes(graph, buffers, widened) - bytes(graph, buffers, lookedUp);
        } catch (IndexOutOfBoundsException e) {
            return 0; // The runtime refuses such a graph, and says why.
        }
    }

    private static long bytes(FlatBuffer graph, int buffers, BitSet chosen) {
        long total = 0;
        for (int i = chosen.nextSetBit(0); i >= 0; i = chosen.nextSetBit(i + 1)) {
            int buffer = graph.tableAt(buffers, i);
            total += graph.length(graph.child(buffer, 0)) + graph.getLong(buffer, 2);
        }
        return total;
    }
}
