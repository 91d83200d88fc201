package mobilize.android.internal.bundle;

import java.io.IOException;
import java.io.RandomAccessFile;
import java.nio.channels.FileChannel.MapMode;
import java.util.BitSet;
import java.util.SortedMap;
import java.util.TreeMap;
import mobilize.android.Backend;
import mobilize.android.internal.bundle.Header.Section;

/** What a bundle's graphs do with their constants, which says what a weight cache will hold. */
public final class Weights {
    // Numbers from LiteRT's schema.
    private static final int FLOAT16 = 1;
    private static final int EMBEDDING_LOOKUP = 7;
    private static final int FULLY_CONNECTED = 9;
    private static final int GATHER = 36;
    /** A smaller matrix isn't worth freeing. */
    private static final int LEAST_FREED_BYTES = 4096;

    /** The start and the end in the file of each matrix that the runtime reads only to build the CPU's cache. */
    public final SortedMap<Long, Long> cached = new TreeMap<>();

    private long stored;
    /** The bytes by which the CPU's cache exceeds the graphs: 16-bit tensors double, and lookup tables are left out. */
    private long growth;

    public Weights(Bundle bundle) throws IOException {
        try (RandomAccessFile file = new RandomAccessFile(bundle.header.file, "r")) {
            for (Section section : bundle.header.sections) {
                long size = section.end - section.begin;
                stored += section.kind == Section.GRAPH || section.kind == Section.WEIGHTS ? size : 0;
                if (section.kind == Section.GRAPH) {
                    long tables = Math.min(size, Integer.MAX_VALUE); // Larger weights lie after the FlatBuffer.
                    read(new FlatBuffer(file.getChannel().map(MapMode.READ_ONLY, section.begin, tables)), section);
                }
            }
        } catch (IndexOutOfBoundsException e) {
            cached.clear(); // The runtime refuses such a graph, and says why.
        }
    }

    /** Estimates the weight cache's size, a little high. core/caches/weights_size.py has the same arithmetic. */
    public long cacheBytes(Backend backend) {
        return backend == Backend.CPU
                ? (long) ((stored + growth) * 1.01) + 100_000
                : (long) (stored * 1.05) + 16_000_000;
    }

    private void read(FlatBuffer graph, Section section) {
        int codes = graph.child(graph.root(), 1);
        int subgraphs = graph.child(graph.root(), 2);
        int buffers = graph.child(graph.root(), 4);
        BitSet lookedUp = new BitSet();
        BitSet matrices = new BitSet();
        BitSet others = new BitSet();
        BitSet halves = new BitSet();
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
                        (looksUp ? lookedUp : number == FULLY_CONNECTED && k == 1 ? matrices : others).set(buffer);
                        halves.set(buffer, graph.getByte(tensor, 1) == FLOAT16);
                    }
                }
            }
        }
        for (int i = 0; i < graph.length(buffers); i++) {
            int buffer = graph.tableAt(buffers, i);
            int inline = graph.child(buffer, 0);
            long size = graph.length(inline) + graph.getLong(buffer, 2);
            if (matrices.get(i) || others.get(i)) {
                growth += halves.get(i) ? size : 0;
            } else if (lookedUp.get(i)) {
                growth -= size;
            }
            if (matrices.get(i) && !others.get(i) && !lookedUp.get(i) && size >= LEAST_FREED_BYTES) {
                long begin = section.begin + (inline == 0 ? graph.getLong(buffer, 1) : inline + Integer.BYTES);
                cached.put(begin, begin + size);
            }
        }
    }
}
